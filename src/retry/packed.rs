//! A request's head, kept for a retry that seldom comes. One buffer is cheaper than a `HeaderMap`.

use bytes::Buf;
use http::request::Parts;
use http::{Extensions, HeaderName, HeaderValue, Method, Request, Uri, Version};

pub(super) struct Packed {
    method: Method,
    uri: Uri,
    version: Version,
    extensions: Extensions,
    /// For each header: a number with both lengths and the sensitive flag, the name, the value.
    headers: Vec<u8>,
}

impl Packed {
    /// Also says whether there is a `grpc-timeout`, which is cheaper to notice here than to look up.
    #[inline]
    pub(super) fn new(parts: &Parts) -> (Self, bool) {
        let mut headers = Vec::with_capacity(parts.headers.len() * 64);
        let mut has_timeout = false;
        for (name, value) in &parts.headers {
            let name = name.as_str();
            has_timeout |= name == "grpc-timeout";
            // A name has fewer than 65,536 bytes.
            let sizes = (value.len() as u64) << 17 | (name.len() as u64) << 1;
            headers.extend_from_slice(&(sizes | u64::from(value.is_sensitive())).to_le_bytes());
            headers.extend_from_slice(name.as_bytes());
            headers.extend_from_slice(value.as_bytes());
        }
        let Parts { method, uri, version, extensions, .. } = parts;
        let (method, uri, extensions) = (method.clone(), uri.clone(), extensions.clone());
        (Self { method, uri, version: *version, extensions, headers }, has_timeout)
    }

    pub(super) fn uri(&self) -> &Uri {
        &self.uri
    }

    pub(super) fn unpack(self) -> Parts {
        let (mut parts, ()) = Request::new(()).into_parts();
        let mut rest = &self.headers[..];
        while let Ok(sizes) = rest.try_get_u64_le() {
            let (name, value);
            (name, rest) = rest.split_at((sizes >> 1) as usize & 0xffff);
            (value, rest) = rest.split_at((sizes >> 17) as usize);
            // HTTP/2 allows a quote in a name, and only `from_lowercase` does too.
            let name = HeaderName::from_lowercase(name).or_else(|_| HeaderName::from_bytes(name));
            if let (Ok(name), Ok(mut value)) = (name, HeaderValue::from_bytes(value)) {
                value.set_sensitive(sizes & 1 == 1);
                parts.headers.append(name, value);
            }
        }
        (parts.method, parts.uri) = (self.method, self.uri);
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
                    rng.lowercase().to_string().repeat(*rng.choice(&[1, 1, 9, 300]).unwrap());
                let bytes: Vec<u8> = (0..rng.usize(..400)).map(|_| rng.u8(0x80..)).collect();
                let mut value = HeaderValue::from_bytes(&bytes).unwrap();
                value.set_sensitive(rng.bool());
                parts.headers.append(HeaderName::try_from(name).unwrap(), value);
            }
            let unpacked = Packed::new(&parts).0.unpack();
            assert!(unpacked.headers.iter().eq(&parts.headers));
            let flags = |parts: &Parts| {
                parts.headers.values().map(HeaderValue::is_sensitive).collect::<Vec<_>>()
            };
            assert_eq!(flags(&unpacked), flags(&parts));
        }
    }
}
