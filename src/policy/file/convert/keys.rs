//! The rules under `[keys]`.

use http::StatusCode;

use super::{Reader, Result, reason, when, with, wrong};
use crate::config::{ConfigError, header_name};
use crate::idempotency::server::{Fingerprint, KeyPolicy, Marker};
use crate::policy::file::code::{Piece, pick};
use crate::policy::file::format::{self, Stored};

impl Reader<'_> {
    pub(super) fn key_policy(&self, fields: &format::Keys) -> Result<KeyPolicy> {
        let mut policy =
            if fields.required { KeyPolicy::required() } else { KeyPolicy::optional() };
        policy = with(policy, fields.header.as_ref(), KeyPolicy::header);
        policy = with(policy, fields.pattern.as_deref(), KeyPolicy::pattern);
        policy = with(policy, fields.ttl.map(|it| it.0), KeyPolicy::ttl);
        policy = with(policy, fields.max_request_size.map(|it| it.0), KeyPolicy::max_request_bytes);
        policy =
            with(policy, fields.max_response_size.map(|it| it.0), KeyPolicy::max_response_bytes);
        policy = when(policy, fields.ignore_malformed, KeyPolicy::ignore_malformed);
        policy = when(policy, fields.wait_for_first, KeyPolicy::wait_for_first);
        policy = match fields.stores {
            None | Some(Stored::Usual) => policy,
            Some(Stored::Successes) => policy.binds(|status| status.is_success()),
            Some(Stored::All) => policy.binds(|_| true),
        };
        policy = match (&fields.status_header, &fields.replay_header) {
            (None, None) => policy,
            (Some(name), None) => {
                policy.marker(Marker::Status(header_name("status_header", name)?))
            }
            (None, Some(name)) => policy.marker(Marker::Flag(header_name("replay_header", name)?)),
            (Some(_), Some(_)) => {
                return wrong("give `status_header` or `replay_header`, not both");
            }
        };
        for (code, status) in &fields.statuses {
            let status =
                StatusCode::from_u16(*status).map_err(|error| ConfigError::new(code, error))?;
            policy = policy.status(reason(code)?, status);
        }
        let fingerprint = match fields.fingerprint.as_deref() {
            None | Some("exact") => None,
            Some("json") => Some(Fingerprint::json()),
            Some(name) => {
                self.piece("fingerprint", name, &["exact", "json"], pick!(Fingerprint))?.1
            }
        };
        policy = with(policy, fingerprint, KeyPolicy::fingerprint);
        if let Some(name) = &fields.on_replay {
            let (words, apply) = self.piece("on_replay", name, &[], pick!(Replay))?;
            policy = with(policy, apply, |policy, apply| apply(policy));
            policy.replay_description = Some(words);
        }
        policy.clone().check().map(|_| policy)
    }
}
