//! Several base URLs for one API, and which of them an attempt goes to.

use std::sync::Arc;

use http::Uri;
use smallvec::SmallVec;

use super::Retrier;
use crate::call::Call;
use crate::config::ConfigError;
use crate::destination::{self, Destination};

/// The most replicas of one API.
const MAX_REPLICAS: usize = u64::BITS as usize;

/// Each API's replicas, in order of preference.
pub(super) struct Replicas(Vec<Vec<Base>>);

struct Base {
    uri: Uri,
    origin: SmallVec<u8, 64>,
}

/// Which replica a call is using.
#[derive(Clone, Copy, Debug)]
pub(super) struct Choice {
    api: usize,
    /// The one that the request names, and the one that the current attempt goes to.
    named: usize,
    current: usize,
    /// A bit for each that the call has been sent to.
    tried: u64,
}

impl Base {
    fn parse(text: &str) -> Result<Self, ConfigError> {
        let is_base =
            |uri: &Uri| uri.scheme().is_some() && uri.host().is_some() && uri.query().is_none();
        let problem =
            || ConfigError::new("replicas", "each must be like `https://host/path`, with no query");
        let uri = text.trim().parse().ok().filter(is_base).ok_or_else(problem)?;
        Ok(Self { origin: destination::origin(&uri), uri })
    }

    fn path(&self) -> &str {
        self.uri.path().trim_end_matches('/')
    }

    fn covers(&self, origin: &[u8], path: &str) -> bool {
        let rest = path.strip_prefix(self.path()).filter(|_| *self.origin == *origin);
        rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    fn destination(&self, retrier: &Retrier) -> Arc<Destination> {
        retrier.destinations.get(&self.uri, 0, &retrier.time)
    }
}

impl Replicas {
    pub(super) fn new(apis: &[Vec<String>]) -> Result<Self, ConfigError> {
        let mut replicas = Self(Vec::new());
        for urls in apis {
            if !(1..=MAX_REPLICAS).contains(&urls.len()) {
                return Err(ConfigError::new("replicas", format_args!("name 1 to {MAX_REPLICAS}")));
            }
            let api = replicas.0.len();
            replicas.0.push(Vec::new());
            for url in urls {
                let base = Base::parse(url)?;
                if replicas.find(&base.uri).is_some() {
                    return Err(ConfigError::new(
                        "replicas",
                        "an earlier base URL covers a later one",
                    ));
                }
                replicas.0[api].push(base);
            }
        }
        Ok(replicas)
    }

    /// The replica that `uri` names, if any.
    #[inline]
    pub(super) fn find(&self, uri: &Uri) -> Option<Choice> {
        self.0.iter().enumerate().find_map(|(api, bases)| {
            let origin = destination::origin(uri);
            let named = bases.iter().position(|base| base.covers(&origin, uri.path()))?;
            Some(Choice { api, named, current: named, tried: 0 })
        })
    }

    /// The API's replicas, from the one that the request names on.
    fn in_turn(&self, choice: Choice) -> impl Iterator<Item = (usize, &Base)> + Clone {
        let bases = self.0[choice.api].iter().enumerate();
        bases.clone().skip(choice.named).chain(bases.take(choice.named))
    }

    /// Sends the call to the first healthy replica, or else to the one that failed longest ago. If it
    /// `may_probe`, because a failure would cost it nothing, it now and then tries one that has failed.
    pub(super) fn choose(
        &self,
        choice: Choice,
        call: &mut Call,
        retrier: &Retrier,
        may_probe: bool,
    ) -> Choice {
        let mut best = None;
        for (place, base) in self.in_turn(choice) {
            let destination = base.destination(retrier);
            let health = &mut destination.lock().health;
            let failed_at = health.failed_at();
            if failed_at.is_none() || (may_probe && health.wants_probe(retrier.time.now())) {
                return self.switch(Choice { current: place, ..choice }, call, retrier);
            }
            best = best.into_iter().chain([(health.is_down(), failed_at, place)]).min();
        }
        let current = best.map_or(choice.current, |(.., place)| place);
        self.switch(Choice { current, ..choice }, call, retrier)
    }

    /// A healthy replica that the call has not tried.
    pub(super) fn other(&self, choice: Choice, retrier: &Retrier) -> Option<Choice> {
        let mut untried =
            self.in_turn(choice).filter(|(place, _)| choice.tried & (1 << place) == 0);
        let (current, _) = untried
            .find(|(_, base)| base.destination(retrier).lock().health.failed_at().is_none())?;
        Some(Choice { current, ..choice })
    }

    /// Sends the call's attempts to the current replica of `choice`.
    pub(super) fn switch(&self, choice: Choice, call: &mut Call, retrier: &Retrier) -> Choice {
        let [named, current] =
            [choice.named, choice.current].map(|place| &self.0[choice.api][place]);
        let target = call.head.uri.path_and_query().map_or("", |target| target.as_str());
        let rest = target.strip_prefix(named.path()).unwrap_or(target);
        let mut parts = current.uri.clone().into_parts();
        let slash = if current.path().is_empty() && !rest.starts_with('/') { "/" } else { "" };
        parts.path_and_query = format!("{}{slash}{rest}", current.path()).parse().ok();
        // Only a URI that grows too long is not valid, and then the attempt goes where the last did.
        if let Ok(uri) = Uri::from_parts(parts) {
            call.redirect(uri, current.destination(retrier));
        }
        Choice { tried: choice.tried | 1 << choice.current, ..choice }
    }
}
