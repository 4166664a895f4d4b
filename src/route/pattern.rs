use std::borrow::Cow;

use http::Method;
use smallvec::SmallVec;

use crate::head::query_pairs;

/// A request's decoded parameters, read at most once however many patterns ask for them.
pub(super) type Query<'a> = SmallVec<(Cow<'a, [u8]>, Cow<'a, [u8]>), 8>;

/// A parsed `METHODS /path?query`.
#[derive(Clone, Debug)]
pub(crate) struct Pattern {
    /// Empty for any.
    pub(crate) methods: Vec<Method>,
    /// `None` stands for `{name}`.
    pub(crate) segments: Vec<Option<Box<str>>>,
    /// Whether more segments may follow.
    pub(crate) is_open: bool,
    /// An empty value stands for any.
    pub(crate) query: Vec<(Vec<u8>, Vec<u8>)>,
}

const METHODS: &str = "GET HEAD POST PUT PATCH DELETE OPTIONS TRACE CONNECT QUERY";

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Err("is empty; `Route::any()` matches everything".into());
        }
        let (methods, target) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
        let (path, query) = target.trim().split_once('?').unwrap_or((target.trim(), ""));
        let mut pattern = Self {
            methods: Vec::new(),
            segments: Vec::new(),
            is_open: path.is_empty(),
            query: query_pairs(query).map(|(name, value)| (name.into(), value.into())).collect(),
        };
        for name in methods.split(['|', ',', ' ', '\t']).filter(|name| !name.is_empty()) {
            let known = METHODS.split(' ').find(|known| known.eq_ignore_ascii_case(name));
            let method = known.and_then(|known| known.parse().ok());
            pattern.methods.push(
                method.ok_or(format!("{name:?} is not a method, and a path starts with `/`"))?,
            );
        }
        if pattern.methods.contains(&Method::GET) {
            pattern.methods.push(Method::HEAD);
        }
        for segment in path.split('/').skip(1) {
            match segment.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) {
                _ if pattern.is_open => return Err("`{*rest}` must come last".into()),
                Some(name) if name.starts_with('*') => pattern.is_open = true,
                Some(name) if !name.contains(['{', '}']) => pattern.segments.push(None),
                _ if segment.starts_with([':', '*']) || segment.contains(['{', '}', ' ']) => {
                    return Err(format!(
                        "write {segment:?} as plain text, `{{name}}` or `{{*rest}}`"
                    ));
                }
                _ => pattern.segments.push(Some(segment.into())),
            }
        }
        Ok(pattern)
    }

    /// Whether the method and the query match. The table sees to the path.
    #[inline]
    pub(super) fn accepts(&self, method: &Method, query: &Query<'_>) -> bool {
        (self.methods.is_empty() || self.methods.contains(method))
            && self.query.iter().all(|(name, value)| {
                query
                    .iter()
                    .any(|(found, is)| **found == **name && (value.is_empty() || **is == **value))
            })
    }

    /// Whether this matches all that `other` does, given that it matches `other`'s segments.
    pub(super) fn covers(&self, other: &Self) -> bool {
        let has_methods = !other.methods.is_empty()
            && other.methods.iter().all(|method| self.methods.contains(method));
        (self.is_open || !other.is_open)
            && (self.methods.is_empty() || has_methods)
            && self.query.iter().all(|pair| other.query.contains(pair))
    }
}
