//! Routes compiled into a tree of path segments, so that a look-up does not grow with their number.

use std::cell::LazyCell;

use percent_encoding::percent_decode_str;

use super::pattern::Pattern;
use super::{Condition, Route};
use crate::config::ConfigError;
use crate::head::Head;

/// Routes and their policies as a builder collects them. `None` is an exemption.
#[derive(Clone, Debug)]
pub(crate) struct Routes<T>(Vec<(Route, Option<T>)>);

impl<T> Default for Routes<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Routes<T> {
    pub(crate) fn add(&mut self, route: impl Into<Route>, policy: T) {
        self.0.push((route.into(), Some(policy)));
    }

    pub(crate) fn exempt(&mut self, route: impl Into<Route>) {
        self.0.push((route.into(), None));
    }

    /// Compiles the routes, passing each policy through `check`. `default` applies where none matches.
    pub(crate) fn build<U>(
        self,
        default: Option<T>,
        mut check: impl FnMut(T) -> Result<U, ConfigError>,
    ) -> Result<Table<U>, ConfigError> {
        let mut table =
            Table { root: Node::default(), rules: Vec::new(), policies: Vec::new(), default: None };
        // An exemption is a hole in the routes, wherever it was written.
        let (exempt, ruled): (Vec<_>, Vec<_>) =
            self.0.into_iter().partition(|(_, policy)| policy.is_none());
        for (route, policy) in exempt.into_iter().chain(ruled) {
            for text in &route.patterns {
                let fail = |problem| ConfigError::new(format_args!("route {text:?}"), problem);
                let pattern = Pattern::parse(text).map_err(fail)?;
                if policy.is_some() && table.hides(&pattern) {
                    return Err(fail(
                        "can never match: an exemption or an earlier route covers it".into(),
                    ));
                }
                table.root.insert(&pattern, table.rules.len());
                table.rules.push(Rule {
                    pattern,
                    conditions: route.conditions.clone(),
                    policy: table.policies.len(),
                });
            }
            table.policies.push(policy.map(&mut check).transpose()?);
        }
        table.default = default.map(check).transpose()?;
        Ok(table)
    }
}

/// Finds the policy for a request.
pub(crate) struct Table<T> {
    root: Node,
    rules: Vec<Rule>,
    policies: Vec<Option<T>>,
    default: Option<T>,
}

struct Rule {
    pattern: Pattern,
    conditions: Vec<Condition>,
    policy: usize,
}

impl<T> Table<T> {
    /// `None` if the request is exempt, or if nothing matches and there is no default.
    #[inline(always)]
    pub(crate) fn find(&self, request: &Head<'_>) -> Option<&T> {
        if self.rules.is_empty() {
            return self.default.as_ref();
        }
        self.rule(request).map_or(&self.default, |rule| &self.policies[rule.policy]).as_ref()
    }

    #[inline(never)]
    fn rule(&self, request: &Head<'_>) -> Option<&Rule> {
        let query = LazyCell::new(|| request.query().collect());
        let accepts = |rule: &Rule| {
            rule.pattern.accepts(request.method, &query)
                && rule.conditions.iter().all(|holds| holds(*request))
        };
        let path = request.uri.path();
        let mut first = usize::MAX;
        self.root.search(segments(path), &mut first, &|index| accepts(&self.rules[index]));
        if let Some(rule) = self.rules.get(first).filter(|rule| !rule.pattern.is_open) {
            return Some(rule);
        }
        // No route names this very path. It may be another spelling of one that is named.
        let respelled = |index: usize| {
            self.policies[self.rules[index].policy].is_some() && accepts(&self.rules[index])
        };
        if path.contains('%') || path.contains("//") || path.ends_with('/') {
            let decoded = percent_decode_str(path).decode_utf8_lossy();
            self.root.search(
                decoded.split('/').filter(|segment| !segment.is_empty()),
                &mut first,
                &respelled,
            );
        }
        let full_path = request.full_path();
        if full_path.len() != path.len() {
            self.root.search(segments(full_path), &mut first, &|index| accepts(&self.rules[index]));
        }
        self.rules.get(first)
    }

    fn hides(&self, pattern: &Pattern) -> bool {
        // No literal segment is "{}", so it reaches only the earlier `{name}` and `{*rest}`.
        let probe = pattern.segments.iter().map(|segment| segment.as_deref().unwrap_or("{}"));
        let mut first = usize::MAX;
        self.root.search(probe, &mut first, &|index| {
            let rule = &self.rules[index];
            rule.policy < self.policies.len()
                && rule.conditions.is_empty()
                && rule.pattern.covers(pattern)
        });
        first != usize::MAX
    }
}

fn segments(path: &str) -> impl Iterator<Item = &str> + Clone {
    path.strip_prefix('/').unwrap_or(path).split('/')
}

#[derive(Default)]
struct Node {
    /// Sorted by segment.
    literals: Vec<(Box<str>, Node)>,
    parameter: Option<Box<Node>>,
    /// The rules whose path ends here, and those that let more follow.
    closed: Vec<usize>,
    open: Vec<usize>,
}

impl Node {
    fn insert(&mut self, pattern: &Pattern, rule: usize) {
        let node = pattern.segments.iter().fold(self, |node, segment| {
            let Some(segment) = segment else { return node.parameter.get_or_insert_default() };
            let place = node.literal(segment).unwrap_or_else(|place| {
                node.literals.insert(place, (segment.clone(), Node::default()));
                place
            });
            &mut node.literals[place].1
        });
        if pattern.is_open { &mut node.open } else { &mut node.closed }.push(rule);
    }

    fn literal(&self, segment: &str) -> Result<usize, usize> {
        self.literals.binary_search_by(|(literal, _)| (**literal).cmp(segment))
    }

    /// Lowers `first` to the earliest accepted rule on this path.
    fn search<'a>(
        &self,
        mut path: impl Iterator<Item = &'a str> + Clone,
        first: &mut usize,
        accepts: &impl Fn(usize) -> bool,
    ) {
        let segment = path.next();
        let closed = if segment.is_none() { &self.closed[..] } else { &[] };
        for rules in [closed, &self.open] {
            if let Some(rule) =
                rules.iter().take_while(|rule| **rule < *first).find(|rule| accepts(**rule))
            {
                *first = *rule;
            }
        }
        let Some(segment) = segment else { return };
        if let Ok(place) = self.literal(segment) {
            self.literals[place].1.search(path.clone(), first, accepts);
        }
        if let Some(node) = &self.parameter {
            node.search(path, first, accepts);
        }
    }
}
