//! The two sides that a layer can be on.

/// Marks a layer that is on a server, as in `RetryLayer<Server>`.
#[derive(Clone, Copy, Debug)]
pub enum Server {}

/// Marks a layer that is in a client, as in `TimeoutLayer<Client>`.
#[derive(Clone, Copy, Debug)]
pub enum Client {}

/// Defines a layer whose clones share the `server::Server` or the `client::Client` of its module.
macro_rules! two_sided_layer {
    ($(#[$doc:meta])* $name:ident) => {
        pub(crate) trait Sided {
            type State;
        }

        impl Sided for $crate::side::Server {
            type State = cfg_select! { feature = "server" => { server::Server } _ => { () } };
        }

        #[cfg(feature = "client")]
        impl Sided for $crate::side::Client {
            type State = client::Client;
        }

        $(#[$doc])*
        #[expect(private_bounds)]
        pub struct $name<Side: Sided = $crate::side::Server> {
            pub(crate) side: std::sync::Arc<Side::State>,
        }

        impl<Side: Sided> Clone for $name<Side> {
            fn clone(&self) -> Self {
                Self { side: self.side.clone() }
            }
        }

        $crate::debug::opaque_debug!($name<Side: Sided>);
    };
}
pub(crate) use two_sided_layer;
