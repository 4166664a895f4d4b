//! Who counts as whom.

use axum::Router;
use tower_steady::*;

use crate::support::*;

fn one_each(caller: Caller) -> Router {
    let rig = Rig::default();
    rig.app(rig.stack().limit(Limit::new("api", Quota::per_minute(1)).per(caller)))
}

async fn are_one(caller: &Caller, first: Call, second: Call) -> bool {
    let app = one_each(caller.clone());
    assert_eq!(first.to(&app).await.status, 200);
    second.to(&app).await.status == 429
}

fn from(peer: &str) -> Call {
    call("GET /").peer(peer)
}

#[tokio::test(start_paused = true)]
async fn ports_mapped_addresses_and_one_ipv6_prefix_are_one_caller() {
    for (first, second, expected) in [
        ("203.0.113.7:1111", "203.0.113.7:2222", true),
        ("203.0.113.7:1111", "[::ffff:203.0.113.7]:1", true),
        ("[2001:db8:0:1::1]:1", "[2001:db8:0:1:ffff::2]:1", true),
        ("[2001:db8:0:1::1]:1", "[2001:db8:0:2::1]:1", false),
        ("[::ffff:203.0.113.7]:1", "[::ffff:203.0.113.8]:1", false),
    ] {
        assert_eq!(
            are_one(&Caller::address(), from(first), from(second)).await,
            expected,
            "{first} {second}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn forwarding_headers_are_read_from_the_right_and_only_from_trusted_proxies() {
    const XFF: &str = "x-forwarded-for";
    let ranges = || Proxies::ranges(["10.0.0.0/8", " 192.0.2.1 "]);
    let cases: [(Option<Proxies>, &str, &str, &[&str], &str); 12] = [
        (None, "10.0.0.1:1", XFF, &["203.0.113.7"], "10.0.0.1:1"),
        (Some(ranges()), "198.51.100.1:1", XFF, &["203.0.113.7"], "198.51.100.1:1"),
        (
            Some(ranges()),
            "10.0.0.1:1",
            XFF,
            &["198.51.100.9, 203.0.113.7,192.0.2.1"],
            "203.0.113.7:1",
        ),
        (
            Some(ranges()),
            "[::ffff:10.0.0.1]:1",
            XFF,
            &["198.51.100.9", "203.0.113.7:55 ,", "10.1.1.1"],
            "203.0.113.7:1",
        ),
        (Some(ranges()), "10.0.0.1:1", XFF, &["203.0.113.7, unknown, 10.2.2.2"], "10.2.2.2:1"),
        (Some(ranges()), "10.0.0.1:1", XFF, &["\u{e9}\", 2001:db8::1"], "[2001:db8::1]:1"),
        (Some(ranges()), "10.0.0.1:1", "forwarded", &["for=203.0.113.7"], "10.0.0.1:1"),
        (
            Some(Proxies::hops(2)),
            "198.51.100.1:1",
            XFF,
            &["192.0.2.9, 203.0.113.7, 198.51.100.2"],
            "203.0.113.7:1",
        ),
        (Some(Proxies::hops(3)), "198.51.100.1:1", XFF, &["203.0.113.7"], "203.0.113.7:1"),
        (
            Some(ranges().forwarded()),
            "10.0.0.1:1",
            "forwarded",
            &["for=\"x, proto=https; For=\"[2001:db8::1]:80\""],
            "[2001:db8::1]:1",
        ),
        (
            Some(ranges().forwarded()),
            "10.0.0.1:1",
            "forwarded",
            &["for=203.0.113.7;by=x", "for=10.0.0.9"],
            "203.0.113.7:1",
        ),
        (
            Some(ranges().forwarded()),
            "10.0.0.1:1",
            "forwarded",
            &["for=203.0.113.7, for=_hidden"],
            "10.0.0.1:1",
        ),
    ];
    for (proxies, peer, name, lines, client) in cases {
        let forwarded = lines.iter().fold(from(peer), |request, line| request.header(name, line));
        assert!(
            are_one(
                &proxies.map_or(Caller::address(), Caller::address_behind),
                forwarded,
                from(client)
            )
            .await,
            "{lines:?}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_missing_peer_address_names_the_fix() {
    let reply = call("GET /").to(&one_each(Caller::address())).await;
    assert_eq!(reply.gist(), "500 peer_address_missing");
    assert!(
        reply.json()["detail"].as_str().unwrap().contains("into_make_service_with_connect_info")
    );
}

#[tokio::test(start_paused = true)]
async fn an_unidentified_request_shares_neither_a_bucket_nor_a_record() {
    let rig = Rig::default();
    for request in [call("GET /").anonymous(), call("GET /").from(" ")] {
        assert_eq!(request.to(&one_each(caller())).await.gist(), "401 caller_unidentified");
    }
    assert_eq!(
        keyed("effect").anonymous().to(&rig.app(rig.stack())).await.gist(),
        "401 caller_unidentified"
    );
    assert_eq!(rig.effects(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_credential_is_one_caller_however_it_is_sent_and_cannot_pose_as_an_account() {
    let bearer = |value| call("GET /").anonymous().header("authorization", value);
    let either = caller().or(Caller::bearer());
    assert!(are_one(&either, call("GET /").from("t"), bearer("bEARER   t ")).await);
    assert!(!are_one(&either, bearer("Bearer t"), bearer("Bearer T")).await);
    assert_eq!(bearer("Basic dDp0").to(&one_each(either)).await.status, 401);

    let account = || {
        let mut request = call("GET /");
        request.0.extensions_mut().insert(42_u64);
        request
    };
    for named in [
        Caller::extension::<u64>(),
        Caller::from_fn(|request| request.extensions.get::<u64>().copied()),
    ] {
        let named = named.or(caller());
        assert!(are_one(&named, account(), account().from("other")).await);
        assert!(!are_one(&named, account(), call("GET /").from("42")).await);
    }
}

#[tokio::test(start_paused = true)]
async fn long_and_non_utf8_names_work_and_stay_distinct() {
    let long = |last: u8| [vec![b'a'; 10 * 1024], vec![last]].concat();
    for (first, second) in [(long(b'x'), long(b'y')), (vec![0xff], vec![0xfe])] {
        assert!(are_one(&caller(), call("GET /").from(&first), call("GET /").from(&first)).await);
        assert!(!are_one(&caller(), call("GET /").from(&first), call("GET /").from(&second)).await);
    }
}
