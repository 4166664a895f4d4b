//! The stored form of a response.
//!
//! Version 1 of the head: the byte 1, the status (`u16`), the headers, and the trailers if there
//! are any. Each of the two is a count (`u32`) and then names and values, each after its length
//! (`u32`). Numbers are big-endian.

use std::fmt;

use bytes::{Buf, BufMut, Bytes};
use http::header::{CONNECTION, GetAll};
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};

const VERSION: u8 = 1;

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
    ) -> Self {
        let connection = headers.get_all(CONNECTION);
        let head = super::scratch(|bytes| {
            bytes.put_u8(VERSION);
            bytes.put_u16(status.as_u16());
            for fields in [Some(headers), trailers].into_iter().flatten() {
                let (count_at, mut count) = (bytes.len(), 0u32);
                bytes.put_u32(0);
                for (name, value) in
                    fields.iter().filter(|(name, _)| is_replayed(name, &connection))
                {
                    for part in [name.as_str().as_bytes(), value.as_bytes()] {
                        bytes.put_u32(part.len() as u32);
                        bytes.put_slice(part);
                    }
                    count += 1;
                }
                bytes[count_at..][..4].copy_from_slice(&count.to_be_bytes());
            }
        });
        Self { head, body: body.clone() }
    }

    /// The response and its trailers; `None` if damaged or of an unknown version.
    #[inline]
    pub(crate) fn open(self) -> Option<(Response<Bytes>, Option<Box<HeaderMap>>)> {
        let mut rest = &self.head[..];
        if rest.try_get_u8().ok()? != VERSION {
            return None;
        }
        let mut response = Response::new(self.body);
        *response.status_mut() = StatusCode::from_u16(rest.try_get_u16().ok()?).ok()?;
        read_fields(&self.head, &mut rest, response.headers_mut())?;
        let mut trailers = (!rest.is_empty()).then(Box::default);
        if let Some(trailers) = trailers.as_deref_mut() {
            read_fields(&self.head, &mut rest, trailers)?;
        }
        rest.is_empty().then_some((response, trailers))
    }
}

fn read_fields(head: &Bytes, rest: &mut &[u8], fields: &mut HeaderMap) -> Option<()> {
    fn part<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
        let len = rest.try_get_u32().ok()? as usize;
        rest.split_off(..len)
    }
    for _ in 0..rest.try_get_u32().ok()? {
        let name = HeaderName::from_bytes(part(rest)?).ok()?;
        let value = HeaderValue::from_maybe_shared(head.slice_ref(part(rest)?)).ok()?;
        fields.try_append(name, value).ok()?;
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
    ) || name.starts_with("x-ratelimit-")
        || name.starts_with("ratelimit")
        || named_by_connection
            .any(|listed| listed.trim_ascii().eq_ignore_ascii_case(name.as_bytes())))
}

impl fmt::Debug for Saved {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Saved").field("size", &self.size()).finish_non_exhaustive()
    }
}
