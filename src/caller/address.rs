use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use http::HeaderName;
use http::header::FORWARDED;
use ipnet::IpNet;

use crate::config::ConfigError;
use crate::head::Head;
use crate::refusal::Reason;
use crate::wire::forwarded;

/// The proxies whose word on the client's address is trusted.
///
/// `X-Forwarded-For` is read from the right, over all its lines, and the first hop that is not a
/// trusted proxy is the client. If that hop is hidden or malformed, the proxy that reported it is
/// taken for the client.
#[derive(Clone, Debug)]
#[must_use]
pub struct Proxies {
    trust: Result<Trust, ConfigError>,
    header: HeaderName,
}

#[derive(Clone, Debug)]
enum Trust {
    Ranges(Arc<[IpNet]>),
    Hops(usize),
}

impl Proxies {
    /// Trusts these addresses or CIDR ranges.
    pub fn ranges(ranges: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let parse = |text: &str| {
            let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from));
            range.map_err(|_| {
                ConfigError::new(
                    "proxies",
                    format_args!("{text:?} is not an address or a CIDR range"),
                )
            })
        };
        Self::new(
            ranges
                .into_iter()
                .map(|range| parse(range.as_ref().trim()))
                .collect::<Result<_, _>>()
                .map(Trust::Ranges),
        )
    }

    /// Trusts the nearest `count` proxies, whatever their addresses. The server must not be
    /// reachable except through them.
    pub fn hops(count: usize) -> Self {
        Self::new(Ok(Trust::Hops(count)))
    }

    /// Reads `Forwarded` (RFC 7239) instead. Only one header is ever read, since a proxy passes on
    /// whatever the client wrote in the other.
    pub fn forwarded(self) -> Self {
        Self { header: FORWARDED, ..self }
    }

    fn new(trust: Result<Trust, ConfigError>) -> Self {
        Self { trust, header: HeaderName::from_static("x-forwarded-for") }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.trust.clone().map(|_| ())
    }

    fn trusts(&self, address: Option<IpAddr>, distance: usize) -> bool {
        match (&self.trust, address) {
            (Ok(Trust::Hops(count)), _) => distance < *count,
            (Ok(Trust::Ranges(ranges)), Some(address)) => {
                ranges.iter().any(|range| range.contains(&address.to_canonical()))
            }
            _ => false,
        }
    }
}

pub(super) fn client(request: &Head<'_>, proxies: Option<&Proxies>) -> Result<IpAddr, Reason> {
    let mut client = peer(request).map(|peer| peer.ip());
    if let Some(proxies) = proxies {
        for (distance, hop) in forwarded::hops(request.headers, &proxies.header).enumerate() {
            if hop.is_none() || !proxies.trusts(client, distance) {
                break;
            }
            client = hop;
        }
    }
    client.ok_or(Reason::PeerAddressMissing)
}

fn peer(request: &Head<'_>) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(info) = request.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
        return Some(info.0);
    }
    #[cfg(feature = "tonic")]
    if let Some(info) = request.extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return info.remote_addr();
    }
    request.extensions.get().copied()
}

/// The bytes that name an address, and how many of them count.
#[inline]
pub(super) fn name(address: IpAddr) -> ([u8; 8], usize) {
    match address.to_canonical() {
        IpAddr::V4(address) => ((u64::from(address.to_bits()) << 32).to_be_bytes(), 4),
        IpAddr::V6(address) => (((address.to_bits() >> 64) as u64).to_be_bytes(), 8),
    }
}
