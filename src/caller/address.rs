use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use http::HeaderName;
use http::header::FORWARDED;
use ipnet::IpNet;

use crate::config::{ConfigError, header_name};
use crate::head::Head;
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
    /// The header has the client's address, rather than a list of hops.
    is_single: bool,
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
        self.read(Ok(FORWARDED), false)
    }

    /// Reads a header that holds the client's address alone, such as `CF-Connecting-IP` or
    /// `X-Real-IP`. It counts only if the peer is a trusted proxy, which must overwrite it.
    pub fn header(self, name: impl AsRef<str>) -> Self {
        self.read(header_name("proxies", name.as_ref()), true)
    }

    fn read(self, header: Result<HeaderName, ConfigError>, is_single: bool) -> Self {
        match header {
            _ if self.is_single || self.header == FORWARDED => {
                Self::new(Err(ConfigError::new("proxies", "only one header can be read")))
            }
            Ok(header) => Self { header, is_single, ..self },
            Err(error) => Self::new(Err(error)),
        }
    }

    fn new(trust: Result<Trust, ConfigError>) -> Self {
        Self { trust, header: HeaderName::from_static("x-forwarded-for"), is_single: false }
    }

    pub(super) fn check(&self) -> Result<(), ConfigError> {
        self.trust.clone().map(|_| ())
    }

    /// Follows the hops back from `client`, which is the peer, for as long as they are trusted.
    fn client(&self, request: &Head<'_>, mut client: Option<IpAddr>) -> Option<IpAddr> {
        let hops = forwarded::hops(request.headers, &self.header);
        for (distance, hop) in hops.take(if self.is_single { 1 } else { usize::MAX }).enumerate() {
            if hop.is_none() || !self.trusts(client, distance) {
                break;
            }
            client = hop;
        }
        client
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

#[inline(always)]
pub(super) fn client(request: &Head<'_>, proxies: Option<&Proxies>) -> Option<IpAddr> {
    let peer = peer(request).map(|peer| peer.ip());
    match proxies {
        Some(proxies) => proxies.client(request, peer).map(plain),
        None => peer.map(plain),
    }
}

#[inline(always)]
fn peer(request: &Head<'_>) -> Option<SocketAddr> {
    #[cfg(feature = "axum")]
    if let Some(info) = request.extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
        return Some(info.0);
    }
    #[cfg(all(feature = "server", feature = "tonic"))]
    if let Some(info) = request.extensions.get::<tonic::transport::server::TcpConnectInfo>() {
        return info.remote_addr();
    }
    let peer = request.extensions.get().copied();
    #[cfg(feature = "axum")]
    let peer = peer.or_else(|| {
        use axum::extract::connect_info::MockConnectInfo;
        request.extensions.get::<MockConnectInfo<SocketAddr>>().map(|mock| mock.0)
    });
    peer
}

/// The IPv4 address that `address` stands for, if it is mapped or has come through NAT64's
/// well-known prefix (RFC 6052 §2.1).
#[inline]
fn plain(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V6(v6) if matches!(v6.segments(), [0x64, 0xff9b, 0, 0, 0, 0, ..]) => {
            Ipv4Addr::from_bits(v6.to_bits() as u32).into()
        }
        _ => address.to_canonical(),
    }
}

/// How many leading bits of an address are one caller.
#[derive(Clone, Copy)]
pub(super) struct Prefix {
    ipv4: u8,
    ipv6: u8,
}

impl Prefix {
    pub(super) const USUAL: Self = Self { ipv4: 32, ipv6: 64 };

    pub(super) fn new(ipv4: u8, ipv6: u8) -> Result<Self, ConfigError> {
        if !(1..=32).contains(&ipv4) || !(1..=128).contains(&ipv6) {
            return Err(ConfigError::new(
                "prefix",
                "has 1 to 32 bits of IPv4, and 1 to 128 of IPv6",
            ));
        }
        Ok(Self { ipv4, ipv6 })
    }

    /// The bytes that name the network of `address`, and how many of them count.
    #[inline(always)]
    pub(super) fn name(self, address: IpAddr) -> ([u8; 16], usize) {
        let ipv4 = |bits: u32| (u128::from(bits) << 96, self.ipv4, 4);
        let (bits, prefix, len) = match plain(address) {
            IpAddr::V4(v4) => ipv4(v4.to_bits()),
            // In these ranges, unrelated IPv4 clients share their first 64 bits.
            IpAddr::V6(v6) => match v6.segments() {
                // Teredo has the client's address last, inverted (RFC 4380 §4).
                [0x2001, 0, ..] => ipv4(!v6.to_bits() as u32),
                // IPv4-compatible (RFC 4291 §2.5.5.1) and IPv4-translated (RFC 2765 §2.1).
                [0, 0, 0, 0, 0 | 0xffff, 0, 0x100..=0xffff, _] => ipv4(v6.to_bits() as u32),
                // A local NAT64 prefix may have it anywhere (RFC 8215 §5).
                [0x64, 0xff9b, 1, ..] => (v6.to_bits(), 128, 16),
                _ => (v6.to_bits(), self.ipv6, if self.ipv6 > 64 { 16 } else { 8 }),
            },
        };
        ((bits & u128::MAX << (128 - prefix)).to_be_bytes(), len)
    }
}
