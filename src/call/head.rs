//! The head of a call's request, which each attempt takes and a retry needs again.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};

use http::request::Parts;
use http::{Extensions, HeaderMap, HeaderName, HeaderValue, Method, Request, Uri, Version};

use crate::head::Head;

pub(crate) struct RequestHead {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) headers: Headers,
    pub(crate) extensions: Extensions,
    version: Version,
}

impl RequestHead {
    #[inline]
    pub(super) fn new(Parts { method, uri, headers, extensions, version, .. }: Parts) -> Self {
        let headers = Headers { map: headers.into(), text: Vec::new() };
        Self { method, uri, headers, extensions, version }
    }

    #[inline]
    pub(crate) fn view(&self) -> Head<'_> {
        let Self { method, uri, headers, extensions, .. } = self;
        Head { method, uri, headers, extensions }
    }

    /// A request with this method and version.
    #[inline(always)]
    pub(crate) fn request<B>(
        &self,
        uri: Uri,
        headers: HeaderMap,
        extensions: Extensions,
        body: B,
    ) -> Request<B> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.version_mut()) = (self.method.clone(), self.version);
        (*request.uri_mut(), *request.headers_mut()) = (uri, headers);
        *request.extensions_mut() = extensions;
        request
    }
}

/// Cloning a `HeaderMap` allocates for each of its values, and few calls need a second one. So an
/// attempt takes the map and leaves its text behind, which is parsed if anybody looks again.
pub(crate) struct Headers {
    map: OnceCell<HeaderMap>,
    text: Vec<u8>,
}

/// What follows a name, and what follows a value. No name or value can contain them.
const PLAIN: u8 = b':';
const SENSITIVE: u8 = b';';
const END: u8 = b'\n';

impl Headers {
    /// A header that few requests have. Comparing a request's names is quicker than hashing this one.
    #[inline]
    pub(crate) fn rare(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.keys().any(|it| it == name).then(|| self.get(name))?
    }

    #[inline]
    pub(super) fn take(&mut self) -> HeaderMap {
        let Some(map) = self.map.take() else { return parse(&self.text) };
        let mut text = Vec::with_capacity(64 * map.len());
        for (name, value) in &map {
            text.extend_from_slice(name.as_str().as_bytes());
            text.push(if value.is_sensitive() { SENSITIVE } else { PLAIN });
            text.extend_from_slice(value.as_bytes());
            text.push(END);
        }
        self.text = text;
        map
    }
}

#[cold]
fn parse(text: &[u8]) -> HeaderMap {
    let header = |line: &[u8]| {
        let mark = line.iter().position(|byte| [PLAIN, SENSITIVE].contains(byte))?;
        let mut value = HeaderValue::from_bytes(&line[mark + 1..]).ok()?;
        value.set_sensitive(line[mark] == SENSITIVE);
        Some((HeaderName::from_lowercase(&line[..mark]).ok()?, value))
    };
    text.split(|byte| *byte == END).filter_map(header).collect()
}

impl Deref for Headers {
    type Target = HeaderMap;

    #[inline]
    fn deref(&self) -> &HeaderMap {
        self.map.get_or_init(|| parse(&self.text))
    }
}

impl DerefMut for Headers {
    fn deref_mut(&mut self) -> &mut HeaderMap {
        self.map.get_or_init(|| parse(&self.text));
        self.map.get_mut().expect("it has just been set")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_headers_come_back_as_they_were() {
        let mut rng = fastrand::Rng::with_seed(5);
        let listed = |map: &HeaderMap| -> Vec<_> {
            map.iter().map(|(name, it)| (name.clone(), it.clone(), it.is_sensitive())).collect()
        };
        for _ in 0..500 {
            let mut map = HeaderMap::new();
            for _ in 0..rng.usize(..40) {
                let name = vec![rng.u8(..128); *rng.choice(&[1, 1, 9, 300]).unwrap()];
                let value: Vec<u8> = (0..rng.usize(..12)).map(|_| rng.u8(..)).collect();
                let header = (HeaderName::from_lowercase(&name), HeaderValue::from_bytes(&value));
                if let (Ok(name), Ok(mut value)) = header {
                    value.set_sensitive(rng.bool());
                    map.append(name, value);
                }
            }
            let mut headers = Headers { map: map.clone().into(), text: Vec::new() };
            for copy in [headers.take(), headers.take(), headers.clone(), headers.take()] {
                assert_eq!(listed(&copy), listed(&map));
            }
        }
    }
}
