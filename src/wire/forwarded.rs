//! The hops in `X-Forwarded-For` and `Forwarded` (RFC 7239).

use std::net::{IpAddr, Ipv4Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// Each hop's address, nearest first; `None` for one that is hidden or malformed.
pub(crate) fn hops<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> + use<'a> {
    let is_structured = name == FORWARDED;
    let lines = headers.get_all(name).into_iter().rev();
    let hops = lines.flat_map(|line| split_from_right(line.as_bytes(), b','));
    hops.filter(|hop| !hop.trim_ascii().is_empty()).map(move |mut hop| {
        if is_structured {
            hop = split_from_right(hop, b';').find_map(|pair| {
                let mut parts = pair.splitn(2, |byte| *byte == b'=');
                parts.next()?.trim_ascii().eq_ignore_ascii_case(b"for").then(|| parts.next())?
            })?;
        }
        address(str::from_utf8(hop).ok()?)
    })
}

/// Splits outside quotes, since a proxy may repeat the client's own text in them, as in `host`.
///
/// Quotes are paired from the right, so that an open one in the forgeable left part cannot swallow
/// what the proxies appended.
fn split_from_right(text: &[u8], separator: u8) -> impl Iterator<Item = &[u8]> {
    let (mut place, mut is_quoted) = (text.len(), false);
    text.rsplit(move |byte| {
        place -= 1;
        if *byte == b'"' {
            is_quoted = !is_quoted || text[..place].ends_with(b"\\");
        }
        *byte == separator && !is_quoted
    })
}

/// An address, with or without quotes, brackets and a port, which may be hidden (RFC 7239 §6.3).
pub(crate) fn address(text: &str) -> Option<IpAddr> {
    let text = text.trim().trim_matches('"');
    let host = match text.strip_prefix('[') {
        Some(bracketed) => bracketed.split_once(']')?.0,
        None => text,
    };
    host.parse().ok().or_else(|| host.split_once(':')?.0.parse::<Ipv4Addr>().ok().map(IpAddr::V4))
}
