//! The settings that the server builders have in common, each written and documented once.

use std::sync::Arc;
use std::time::Duration;

use crate::clock::Time;
use crate::config::ConfigError;
use crate::refusal::Renderer;
use crate::route::Routes;
use crate::store::{Bounded, Store};
use crate::work::{Background, Durability};

#[derive(Clone)]
pub(crate) struct Setup {
    pub(crate) time: Time,
    pub(crate) renderer: Renderer,
    pub(crate) store: Option<Arc<dyn Store>>,
    pub(crate) store_timeout: Duration,
    pub(crate) marked: Routes<()>,
    pub(crate) background: Background,
    pub(crate) max_detached: usize,
    pub(crate) max_run_time: Duration,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            time: Time::default(),
            renderer: Renderer::default(),
            store: None,
            store_timeout: Bounded::TIMEOUT,
            marked: Routes::default(),
            background: Background::default(),
            max_detached: 10_000,
            max_run_time: Duration::from_mins(10),
        }
    }
}

impl Setup {
    pub(crate) fn bounded(&self) -> Result<Bounded, ConfigError> {
        Bounded::new(self.store.clone(), self.time.clone(), self.store_timeout)
    }

    pub(crate) fn durability(&self) -> Result<Durability, ConfigError> {
        ConfigError::unless_positive("max_run_time", self.max_run_time)?;
        if self.max_detached == 0 {
            return Err(ConfigError::new("max_detached", "must be at least 1"));
        }
        Ok(Durability {
            marked: self.marked.clone().build(None, Ok)?,
            background: self.background.clone(),
            max_detached: self.max_detached,
            max_run_time: self.max_run_time,
        })
    }
}

/// Adds groups of setters to a builder that has `fn set(self, impl Fn(&mut Setup)) -> Self`.
macro_rules! setters {
    (basics) => {
        /// The source of time. The default is the system's.
        pub fn clock(self, clock: impl $crate::Clock) -> Self {
            let time = $crate::clock::Time::new(clock);
            self.set(|setup| setup.time = time.clone())
        }

        /// How refusals look. The default is `application/problem+json`.
        pub fn renderer(self, renderer: $crate::Renderer) -> Self {
            self.set(|setup| setup.renderer = renderer.clone())
        }
    };
    (store) => {
        /// Where state lives. The default is a new [`MemoryStore`](crate::store::MemoryStore).
        pub fn store(self, store: impl $crate::Store) -> Self {
            let store: std::sync::Arc<dyn $crate::Store> = std::sync::Arc::new(store);
            self.set(|setup| setup.store = Some(store.clone()))
        }

        /// How long one store operation may take, connecting included: 1 s.
        pub fn store_timeout(self, timeout: std::time::Duration) -> Self {
            self.set(|setup| setup.store_timeout = timeout)
        }
    };
    (work) => {
        /// Marks a route whose handler has no effect until it calls
        /// [`Work::commit`](crate::Work::commit). Until then a timeout cancels it and frees its key.
        ///
        /// When the timeout and idempotency layers are both in use, tell the outer one.
        pub fn handler_commits(self, route: impl Into<$crate::Route>) -> Self {
            let route = route.into();
            self.set(|setup| setup.marked.add(route.clone(), ()))
        }

        /// How many tasks may run on for callers who have left: 10,000. Past that, new keyed and
        /// marked requests are refused with 503.
        pub fn max_detached(self, tasks: usize) -> Self {
            self.set(|setup| setup.max_detached = tasks)
        }

        /// When a handler that no timeout can stop is cancelled after all: 10 minutes, or its
        /// timeout if that is longer.
        pub fn max_run_time(self, limit: std::time::Duration) -> Self {
            self.set(|setup| setup.max_run_time = limit)
        }
    };
    ($($group:ident),+) => {
        $($crate::setup::setters!($group);)+
    };
}
pub(crate) use setters;
