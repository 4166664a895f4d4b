//! Calls the builders as a file says. Each error is put on the line that caused it.

mod keys;
mod limits;
mod rules;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use self::limits::{headers, outage};
use super::code::{Code, Piece, pick};
use super::format::{self, Document};
use super::templates::{self, Template, Templates};
use super::units::{List, Span};
use super::{Source, unknown};
use crate::config::{ConfigError, header_name};
use crate::refusal::{Reason, Renderer};
use crate::retry::RetryPolicy;
use crate::stack::server::{ServerStack, ServerStackBuilder};

type Result<T> = std::result::Result<T, ConfigError>;

/// Applies `set` to `target` if there is a `value`.
fn with<T, V>(target: T, value: Option<V>, set: impl FnOnce(T, V) -> T) -> T {
    match value {
        Some(value) => set(target, value),
        None => target,
    }
}

fn when<T>(target: T, is_set: bool, set: impl FnOnce(T) -> T) -> T {
    if is_set { set(target) } else { target }
}

fn wrong<T>(problem: &str) -> Result<T> {
    Err(ConfigError::message(problem.into()))
}

struct Reader<'a> {
    document: &'a Document,
    source: &'a Source,
    /// `None` if the file is only described, and its code has stand-ins.
    code: Option<&'a Code>,
}

pub(super) fn server(
    document: &Document,
    source: &Source,
    code: Option<&Code>,
) -> Result<ServerStackBuilder> {
    let reader = Reader { document, source, code };
    let caller = reader.at(&[&"caller"], || match reader.caller(&document.caller)? {
        Some(caller) => Ok(caller),
        None => wrong("say whose requests count together, as in `caller = \"header:x-api-key\"`"),
    })?;
    let scope = reader.at(&[&"key_scope"], || reader.caller(&document.key_scope))?;
    if !document.every_request.ignore_keys {
        let field = if scope.is_some() { "key_scope" } else { "caller" };
        reader.at(&[&field], || scope.as_ref().unwrap_or(&caller).check_lasting())?;
    }
    let stack = with(ServerStack::builder(caller), scope, ServerStackBuilder::key_scope);
    let stack = reader.settings(reader.plans(reader.rules(stack)?)?)?;
    let stack = stack.retry_advice(reader.at(&[&"retry"], || retry(&document.retry))?);
    Ok(with(stack, reader.renderer()?, ServerStackBuilder::renderer))
}

impl Reader<'_> {
    fn at<T>(&self, path: &[&dyn Display], read: impl FnOnce() -> Result<T>) -> Result<T> {
        read().map_err(|error| self.source.at(path, error))
    }

    /// The words for `name`, and the code of that `kind` unless the file is only described.
    fn piece<T>(
        &self,
        kind: &str,
        name: &str,
        built_in: &[&str],
        pick: impl Fn(&Piece) -> Option<T>,
    ) -> Result<(Arc<str>, Option<T>)> {
        let declared = &self.document.code;
        let Some(words) = declared.get(name) else {
            let known = built_in.iter().copied().chain(declared.keys().map(String::as_str));
            return Err(
                unknown(kind, name, known).and("the server's own names are listed under `[code]`")
            );
        };
        let find = |code: &Code| {
            let missing =
                || ConfigError::message(format!("the server has no `Code::{kind}({name:?}, ..)`"));
            code.0.get(name).and_then(&pick).ok_or_else(missing)
        };
        Ok((words.as_str().into(), self.code.map(find).transpose()?))
    }

    fn settings(&self, stack: ServerStackBuilder) -> Result<ServerStackBuilder> {
        let server = &self.document.server;
        let time = |field: &str, span| self.at(&[&"server", &field], || positive(span));
        let (lease, run_time) =
            (time("lease", server.lease)?, time("max_run_time", server.max_run_time)?);
        let header =
            server.deadline_header.as_deref().map(|name| header_name("deadline_header", name));
        let header = self.at(&[&"server", &"deadline_header"], || header.transpose())?;
        let stack = stack.rate_limit(|limits| {
            let limits =
                with(limits.headers(headers(&self.document.headers)), server.outage, |it, own| {
                    it.outage(outage(own))
                });
            let limits = with(limits, server.remember_plans, |it, time| it.remember_plans(time.0));
            when(limits, server.count_preflights, |it| it.count_preflights())
        });
        let stack =
            with(stack, header, |stack, header| stack.timeout(|it| it.deadline_header(header)));
        let stack = with(stack, lease, |stack, lease| stack.idempotency(|it| it.lease(lease)));
        let stack = with(stack, run_time, ServerStackBuilder::max_run_time);
        let stack =
            with(stack, server.max_detached.map(usize::from), ServerStackBuilder::max_detached);
        Ok(when(stack, server.shed_load, ServerStackBuilder::shed_load))
    }

    fn renderer(&self) -> Result<Option<Renderer>> {
        let Document { errors, renderer, .. } = self.document;
        if let Some(name) = renderer {
            return self.at(&[&"renderer"], || {
                if !errors.is_empty() {
                    return wrong("give `renderer` or `errors`, not both");
                }
                let unknown_body = Renderer::new(|refusal| refusal.json(""));
                Ok(Some(
                    self.piece("renderer", name, &[], pick!(Renderer))?.1.unwrap_or(unknown_body),
                ))
            });
        }
        let mut all = Templates::default();
        for (place, error) in errors.iter().enumerate() {
            let reason = self.at(&[&"errors", &place, &"code"], || {
                error.code.as_deref().map(reason).transpose()
            })?;
            self.at(&[&"errors", &place, &"json"], || {
                let covers = |it: &Template| {
                    it.reason.is_none_or(|it| Some(it) == reason)
                        && it.status.is_none_or(|it| Some(it) == error.status)
                };
                if all.templates.iter().any(covers) {
                    return wrong("can never match: an earlier error covers it");
                } else if error.json.is_null() {
                    return wrong("an error needs `json`");
                }
                let names = templates::placeholders(&error.json).into_iter();
                for name in names.filter(|name| !templates::BUILT_IN.contains(&&**name)) {
                    let (words, value) =
                        self.piece("value", &name, &templates::BUILT_IN, pick!(Value))?;
                    all.values.insert(
                        name,
                        value.unwrap_or(Arc::new(move |_| format!("<{words}>").into())),
                    );
                }
                Ok(())
            })?;
            all.templates.push(Template { reason, status: error.status, json: error.json.clone() });
        }
        Ok((!errors.is_empty()).then(|| all.into_renderer()))
    }
}

fn named<'a, T>(kind: &str, name: &str, all: &'a BTreeMap<String, T>) -> Result<&'a T> {
    all.get(name).ok_or_else(|| unknown(kind, name, all.keys().map(String::as_str)))
}

fn reason(code: &str) -> Result<Reason> {
    let found = Reason::ALL.iter().find(|reason| reason.code() == code.trim());
    found
        .copied()
        .ok_or_else(|| unknown("error code", code, Reason::ALL.iter().map(|it| it.code())))
}

fn positive(span: Option<Span>) -> Result<Option<Duration>> {
    span.map(|Span(time)| ConfigError::unless_positive("duration", time).map(|()| time)).transpose()
}

fn retry(fields: &format::Retry) -> Result<RetryPolicy> {
    let statuses = |list: &List<String>| -> Result<Vec<u16>> {
        let range = |text: &String| match (&*text.to_lowercase(), text.parse()) {
            ("5xx", _) => Ok(500..=599),
            (_, Ok(status)) => Ok(status..=status),
            _ => wrong(&format!("{text:?} is not a status, such as `429` or `5xx`")),
        };
        Ok(list.0.iter().map(range).collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
    };
    let mut policy = with(RetryPolicy::new(), fields.max_retries, RetryPolicy::max_retries);
    policy = with(policy, fields.backoff.map(|it| it.0), RetryPolicy::backoff);
    policy = with(policy, fields.max_backoff.map(|it| it.0), RetryPolicy::max_backoff);
    policy = with(policy, fields.jitter.map(|it| it.0), RetryPolicy::jitter);
    policy =
        with(policy, fields.statuses.as_ref().map(statuses).transpose()?, RetryPolicy::statuses);
    policy = with(
        policy,
        fields.retry_after_on.as_ref().map(statuses).transpose()?,
        RetryPolicy::retry_after_on,
    );
    policy.check().map(|()| policy)
}
