use std::borrow::Cow;
use std::fmt;

use http::request::Parts;
use http::{Extensions, HeaderMap, Method, Request, Uri};
use percent_encoding::percent_decode_str;

/// A read-only view of a request without its body, as your closures see it.
// Inside the crate it goes by reference: copying one that was just written stalls the processor.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub struct Head<'a> {
    /// The request's method.
    pub method: &'a Method,
    /// The request's URI.
    pub uri: &'a Uri,
    /// The request's headers.
    pub headers: &'a HeaderMap,
    /// The request's extensions, where authentication leaves what it found.
    pub extensions: &'a Extensions,
}

impl<'a> Head<'a> {
    /// The decoded names and values of the query, in order. They stay bytes, so that two invalid
    /// escapes do not become the same replacement character.
    pub(crate) fn query(&self) -> impl Iterator<Item = (Cow<'a, [u8]>, Cow<'a, [u8]>)> + use<'a> {
        query_pairs(self.uri.query().unwrap_or(""))
    }

    /// The path as it arrived, before a nested router stripped its prefix.
    pub(crate) fn full_path(&self) -> &'a str {
        self.original_path().unwrap_or(self.uri.path())
    }

    /// The same, or `None` if it cannot be known whether a prefix was stripped.
    #[inline]
    pub(crate) fn original_path(&self) -> Option<&'a str> {
        cfg_select! {
            feature = "axum" => { self.extensions.get::<axum::extract::OriginalUri>().map(|it| it.path()) }
            _ => { None }
        }
    }

    #[inline(never)]
    pub(crate) fn cloned_parts(&self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        parts.method = self.method.clone();
        parts.uri = self.uri.clone();
        parts.headers = self.headers.clone();
        parts.extensions = self.extensions.clone();
        parts
    }
}

pub(crate) fn query_pairs(query: &str) -> impl Iterator<Item = (Cow<'_, [u8]>, Cow<'_, [u8]>)> {
    fn decode(text: &str) -> Cow<'_, [u8]> {
        if text.contains('+') {
            return percent_decode_str(&text.replace('+', " ")).collect();
        }
        percent_decode_str(text).into()
    }
    query.split('&').filter(|pair| !pair.is_empty()).map(|pair| {
        let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
        (decode(name), decode(value))
    })
}

impl<'a, B> From<&'a Request<B>> for Head<'a> {
    #[inline]
    fn from(request: &'a Request<B>) -> Self {
        Self {
            method: request.method(),
            uri: request.uri(),
            headers: request.headers(),
            extensions: request.extensions(),
        }
    }
}

impl<'a> From<&'a Parts> for Head<'a> {
    #[inline]
    fn from(parts: &'a Parts) -> Self {
        let Parts { method, uri, headers, extensions, .. } = parts;
        Self { method, uri, headers, extensions }
    }
}

// Headers and the query may hold credentials.
impl fmt::Debug for Head<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head")
            .field("method", self.method)
            .field("path", &self.uri.path())
            .finish_non_exhaustive()
    }
}
