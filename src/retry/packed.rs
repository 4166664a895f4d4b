//! A request's head, kept for a retry that seldom comes. One buffer is cheaper than a `HeaderMap`.

use http::request::Parts;
use http::{Extensions, HeaderName, HeaderValue, Method, Request, Uri, Version};

use crate::head::Head;

const CAPACITY: usize = 512;

pub(super) struct Packed {
    method: Method,
    uri: Option<Uri>,
    version: Version,
    extensions: Extensions,
    /// For each header: the name's length, the value's, the sensitive flag, the name, the value.
    buffer: [u8; CAPACITY],
    used: usize,
    /// The first header that does not fit, and all after it.
    rest: Vec<(HeaderName, HeaderValue)>,
}

impl Packed {
    #[inline]
    pub(super) fn new() -> Self {
        Self {
            method: Method::GET,
            uri: None,
            version: Version::HTTP_11,
            extensions: Extensions::new(),
            buffer: [0; CAPACITY],
            used: 0,
            rest: Vec::new(),
        }
    }

    /// Also says whether there is a `grpc-timeout`, which is cheaper to notice here than to look up.
    #[inline]
    pub(super) fn fill(&mut self, request: &Head<'_>, version: Version) -> bool {
        (self.method, self.version) = (request.method.clone(), version);
        self.uri = Some(request.uri.clone());
        if !request.extensions.is_empty() {
            self.extensions = request.extensions.clone();
        }
        let (mut free, mut used, mut has_timeout) = (&mut self.buffer[..], 0, false);
        for (header, value) in request.headers {
            let (name, text) = (header.as_str().as_bytes(), value.as_bytes());
            has_timeout |= name == b"grpc-timeout";
            let size = 3 + name.len() + text.len();
            match (
                std::mem::take(&mut free).split_at_mut_checked(size),
                u8::try_from(name.len()),
                u8::try_from(text.len()),
            ) {
                (Some(([a, b, c, entry @ ..], after)), Ok(name_len), Ok(text_len)) => {
                    (*a, *b, *c) = (name_len, text_len, value.is_sensitive().into());
                    let (first, second) = entry.split_at_mut(name.len());
                    first.copy_from_slice(name);
                    second.copy_from_slice(text);
                    (free, used) = (after, used + size);
                }
                _ => self.rest.push((header.clone(), value.clone())),
            }
        }
        self.used = used;
        has_timeout
    }

    pub(super) fn uri(&self) -> Uri {
        self.uri.clone().unwrap_or_default()
    }

    pub(super) fn unpack(self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        let mut packed = &self.buffer[..self.used];
        while let [name_len, value_len, is_sensitive, after @ ..] = packed {
            let (name, after) = after.split_at((*name_len).into());
            let (value, after) = after.split_at((*value_len).into());
            let name = HeaderName::from_bytes(name);
            if let (Ok(name), Ok(mut value)) = (name, HeaderValue::from_bytes(value)) {
                value.set_sensitive(*is_sensitive == 1);
                parts.headers.append(name, value);
            }
            packed = after;
        }
        for (name, value) in self.rest {
            parts.headers.append(name, value);
        }
        (parts.method, parts.uri) = (self.method, self.uri.unwrap_or_default());
        (parts.version, parts.extensions) = (self.version, self.extensions);
        parts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_headers_come_back_as_they_were() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..200 {
            let (mut parts, ()) = Request::new(()).into_parts();
            for _ in 0..rng.usize(..12) {
                let name =
                    rng.lowercase().to_string().repeat(*rng.choice(&[1, 1, 5, 9, 300]).unwrap());
                let bytes: Vec<u8> =
                    (0..rng.usize(..400) >> rng.u32(..5)).map(|_| rng.u8(0x80..)).collect();
                let mut value = HeaderValue::from_bytes(&bytes).unwrap();
                value.set_sensitive(rng.bool());
                parts.headers.append(HeaderName::try_from(name).unwrap(), value);
            }
            let mut packed = Packed::new();
            packed.fill(&(&parts).into(), parts.version);
            let unpacked = packed.unpack();
            assert!(unpacked.headers.iter().eq(&parts.headers));
            let flags = |parts: &Parts| {
                parts.headers.values().map(HeaderValue::is_sensitive).collect::<Vec<_>>()
            };
            assert_eq!(flags(&unpacked), flags(&parts));
        }
    }
}
