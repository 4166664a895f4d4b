//! The stored form of a response.
//!
//! Version 1 of the head: the byte 1, the status (`u16`), the headers, and the trailers if there
//! are any. Each of the two is a count (`u32`) and then names and values, each after its length
//! (`u32`). Numbers are big-endian. The first header may be a [`PathMark`], which is not replayed.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};
use http::header::{CONNECTION, GetAll};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use twox_hash::XxHash3_128;

const VERSION: u8 = 1;
const PATH_MARK: &[u8] = b"steady-path";

/// A short hash of the whole path that a response was for, in eight letters.
///
/// It tells nested routers apart. Only the feature `axum` reveals their prefixes, so those stay out of
/// the fingerprint, which must be the same in every build.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct PathMark([u8; 8]);

impl PathMark {
    #[inline]
    pub(crate) fn of(path: &str) -> Self {
        let hash = XxHash3_128::oneshot(path.as_bytes()) as u64;
        Self(hash.to_be_bytes().map(|byte| b'a' + byte % 16))
    }
}

/// A response as a store keeps it: two opaque strings of bytes.
///
/// Either may be part of a larger buffer, so a store that keeps them in memory should copy them.
#[derive(Clone, PartialEq, Eq)]
pub struct Saved {
    /// The status, headers and trailers, in a versioned format.
    pub head: Bytes,
    /// The body.
    pub body: Bytes,
}

impl Saved {
    /// The bytes in both parts.
    pub fn size(&self) -> usize {
        self.head.len() + self.body.len()
    }

    /// Keeps all that a replay may repeat.
    pub(crate) fn new(
        status: StatusCode,
        headers: &HeaderMap,
        body: &Bytes,
        trailers: Option<&HeaderMap>,
        mut path: Option<PathMark>,
    ) -> Self {
        let connection = headers.get_all(CONNECTION);
        let head = super::scratch(|bytes| {
            bytes.put_u8(VERSION);
            bytes.put_u16(status.as_u16());
            for fields in [Some(headers), trailers].into_iter().flatten() {
                let (count_at, mut count) = (bytes.len(), 0u32);
                bytes.put_u32(0);
                let mut put = |name: &[u8], value: &[u8]| {
                    for part in [name, value] {
                        bytes.put_u32(part.len() as u32);
                        bytes.put_slice(part);
                    }
                    count += 1;
                };
                if let Some(PathMark(mark)) = path.take() {
                    put(PATH_MARK, &mark);
                }
                for (name, value) in
                    fields.iter().filter(|(name, _)| is_replayed(name, &connection))
                {
                    put(name.as_str().as_bytes(), value.as_bytes());
                }
                bytes[count_at..][..4].copy_from_slice(&count.to_be_bytes());
            }
        });
        Self { head, body: body.clone() }
    }

    /// Whose response it is, if the server that stored it could tell.
    #[inline]
    pub(crate) fn path(&self) -> Option<PathMark> {
        // The version, the status and the count come first.
        let rest = &mut self.head.get(7..)?;
        part(rest).filter(|name| *name == PATH_MARK)?;
        part(rest)?.try_into().ok().map(PathMark)
    }

    /// The response and its trailers; `None` if damaged or of an unknown version.
    #[inline]
    pub(crate) fn open(self) -> Option<(Response<Bytes>, Option<Box<HeaderMap>>)> {
        let mut rest = &self.head[..];
        if rest.try_get_u8().ok()? != VERSION {
            return None;
        }
        let has_mark = self.path().is_some();
        let mut response = Response::new(self.body);
        *response.status_mut() = StatusCode::from_u16(rest.try_get_u16().ok()?).ok()?;
        read_fields(&self.head, &mut rest, has_mark, response.headers_mut())?;
        let mut trailers = (!rest.is_empty()).then(Box::default);
        if let Some(trailers) = trailers.as_deref_mut() {
            read_fields(&self.head, &mut rest, false, trailers)?;
        }
        rest.is_empty().then_some((response, trailers))
    }
}

#[inline]
fn part<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = rest.try_get_u32().ok()? as usize;
    rest.split_off(..len)
}

fn read_fields(
    head: &Bytes,
    rest: &mut &[u8],
    skips_first: bool,
    fields: &mut HeaderMap,
) -> Option<()> {
    for at in 0..rest.try_get_u32().ok()? {
        let (name, value) = (part(rest)?, part(rest)?);
        if at > 0 || !skips_first {
            let value = HeaderValue::from_maybe_shared(head.slice_ref(value)).ok()?;
            fields.try_append(HeaderName::from_bytes(name).ok()?, value).ok()?;
        }
    }
    Some(())
}

/// Not cookies, hop-by-hop fields (RFC 9110 §7.6.1), or a count that will be stale.
fn is_replayed(name: &HeaderName, connection: &GetAll<'_, HeaderValue>) -> bool {
    let name = name.as_str();
    let mut named_by_connection =
        connection.iter().flat_map(|line| line.as_bytes().split(|byte| *byte == b','));
    !(matches!(
        name,
        "set-cookie"
            | "connection"
            | "proxy-connection"
            | "keep-alive"
            | "te"
            | "transfer-encoding"
            | "upgrade"
    ) || name.as_bytes() == PATH_MARK
        || name.starts_with("x-ratelimit-")
        || name.starts_with("ratelimit")
        || named_by_connection
            .any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_bytes())))
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").field("size", &self.size()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_mark_of_a_path_keeps_its_stored_form() {
        let path = Some(PathMark::of("/v1/charges"));
        let saved = Saved::new(StatusCode::OK, &HeaderMap::new(), &Bytes::new(), None, path);
        assert_eq!(saved.head, &b"\x01\0\xc8\0\0\0\x01\0\0\0\x0bsteady-path\0\0\0\x08kgmcgjaf"[..]);
    }
}
