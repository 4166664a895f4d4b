//! The hops in `X-Forwarded-For` and `Forwarded` (RFC 7239).

use std::net::{IpAddr, Ipv4Addr};

use http::header::FORWARDED;
use http::{HeaderMap, HeaderName};

/// Each hop's address, nearest first; `None` for one that is hidden or malformed.
///
/// Splitting ignores quotes. No address holds a comma, and an open quote in the forgeable left
/// part must not swallow what the proxies appended.
pub(crate) fn hops<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = Option<IpAddr>> + use<'a> {
    let is_structured = name == FORWARDED;
    let lines = headers.get_all(name).into_iter().rev();
    let hops = lines.flat_map(|line| line.as_bytes().rsplit(|byte| *byte == b','));
    hops.filter(|hop| !hop.trim_ascii().is_empty()).map(move |hop| {
        let hop = str::from_utf8(hop).ok()?;
        if !is_structured {
            return address(hop);
        }
        let mut pairs = hop.split(';').filter_map(|pair| pair.split_once('='));
        address(pairs.find(|(name, _)| name.trim().eq_ignore_ascii_case("for"))?.1)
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
