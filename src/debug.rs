//! `Debug` output that shows no credential.

/// Implements `Debug` as the bare name, for types that hold closures or credentials.
macro_rules! opaque_debug {
    ($($name:ident $(<$($param:ident $(: $bound:path)?),+>)?),+ $(,)?) => {$(
        impl $(<$($param $(: $bound)?),+>)? std::fmt::Debug for $name $(<$($param),+>)? {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )+};
}
pub(crate) use opaque_debug;
