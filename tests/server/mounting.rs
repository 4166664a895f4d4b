//! The layers inside other people's stacks.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::task::{Context, Poll};

use axum::Router;
use axum::routing::get;
use http::{Request, Response};
use hyper_util::client::legacy::Client;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tower::{Layer, Service, ServiceBuilder};
use tower_steady::*;

use crate::support::*;

fn five() -> ServerStack {
    ServerStack::builder(Caller::everyone())
        .ignore_keys()
        .limit(Limit::new("api", Quota::per_hour(5)))
        .build()
        .unwrap()
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Sends one request on a connection of its own.
async fn fetch(address: SocketAddr, request: Call) -> Reply {
    let mut request = request.0;
    *request.uri_mut() = format!("http://{address}{}", request.uri()).parse().unwrap();
    Reply::read(Client::builder(TokioExecutor::new()).build_http().request(request).await.unwrap())
        .await
}

#[tokio::test]
async fn every_way_of_mounting_on_axum_shares_one_count() {
    let routes = || Router::new().route("/a", get(async || ())).route("/b", get(async || ()));
    let shared = five();
    for app in [
        Router::new().nest("/v1", routes()).layer(five()),
        Router::new().nest("/v1", routes()).route_layer(five()),
        Router::new().nest("/v1", routes().layer(five())),
        Router::new()
            .route("/v1/a", get(async || ()).layer(shared.clone()))
            .route("/v1/b", get(async || ()).route_layer(shared)),
    ] {
        let (listener, address) = listen().await;
        tokio::spawn(axum::serve(listener, app).into_future());
        let replies = futures_util::future::join_all(
            (0..20).map(|n| fetch(address, call(["GET /v1/a", "GET /v1/b"][n % 2]))),
        )
        .await;
        assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 5);
    }
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn nested_routers_are_told_apart_and_axums_peer_address_is_found() {
    let rig = Rig::default();
    let stack = ServerStack::builder(Caller::address())
        .key_scope(Caller::everyone())
        .store(store::MemoryStore::new())
        .rate_limit(|limits| limits.route("/v1/x", [Limit::new("api", Quota::per_hour(5))]));
    let api = rig.app(stack);
    let app = Router::new().nest_service("/v1", api.clone()).nest_service("/v2", api);
    let (listener, address) = listen().await;
    tokio::spawn(
        axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>())
            .into_future(),
    );
    assert_eq!(fetch(address, call("POST /v1/x").key("k")).await.remaining(), 4);
    assert_eq!(
        fetch(address, call("POST /v2/x").key("k")).await.gist(),
        "422 idempotency_key_reused"
    );
}

#[tokio::test]
async fn a_bare_hyper_server_limits_replays_and_upgrades() {
    let stack = ServerStack::builder(Caller::address())
        .key_scope(Caller::everyone())
        .store(store::MemoryStore::new())
        .limit(Limit::new("api", Quota::per_hour(3)))
        .build()
        .unwrap();
    let service = stack.layer(tower::service_fn(async |mut request: Request<Body>| {
        if request.headers().contains_key("upgrade") {
            let upgrade = hyper::upgrade::on(&mut request);
            tokio::spawn(async {
                TokioIo::new(upgrade.await.unwrap()).write_all(b"upgraded").await
            });
            return Response::builder().status(101).header("upgrade", "echo").body(Body::empty());
        }
        Ok(Response::new(request.into_body()))
    }));
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((socket, peer)) = listener.accept().await {
            let service =
                ServiceBuilder::new().layer(axum::Extension(peer)).service(service.clone());
            let connection = hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(socket), TowerToHyperService::new(service));
            tokio::spawn(connection.with_upgrades());
        }
    });
    for gist in ["200 echo created", "200 echo replayed"] {
        assert_eq!(fetch(address, keyed("").body("echo")).await.gist(), gist);
    }
    let (mut socket, mut answer) =
        (tokio::net::TcpStream::connect(address).await.unwrap(), String::new());
    socket.write_all(b"POST / HTTP/1.1\r\nhost: x\r\nconnection: upgrade\r\nupgrade: echo\r\nidempotency-key: u\r\n\r\n").await.unwrap();
    socket.read_to_string(&mut answer).await.unwrap();
    assert!(answer.starts_with("HTTP/1.1 101") && answer.ends_with("upgraded"), "{answer}");
    assert_eq!(fetch(address, call("GET /")).await.status, 429);
}

#[tokio::test(start_paused = true)]
async fn refusals_replays_and_waiting_duplicates_hold_no_permit() {
    for is_buffered in [false, true] {
        let rig = Rig::default();
        let limited = ServiceBuilder::new()
            .concurrency_limit(1)
            .map_err(|never: Infallible| -> tower::BoxError { match never {} })
            .service(rig.handler());
        let inner = if is_buffered {
            tower::util::Either::Left(tower::buffer::Buffer::new(limited, 1))
        } else {
            tower::util::Either::Right(limited)
        };
        let stack = rig.stack().limit(Limit::new("api", Quota::per_hour(5)));
        let mut service = stack
            .idempotency(|keys| keys.policy(KeyPolicy::optional().wait_for_first()))
            .build()
            .unwrap()
            .layer(inner);
        keyed("effect").to(&service).await;
        let slow = [
            call("POST /").key("slow").script("5s effect").start(&service),
            call("POST /").key("slow").start(&service),
        ];
        idle().await;
        let queued = call("GET /").start(&service);
        assert_eq!(keyed("effect").to(&service).await.gist(), "200 1 replayed");
        Service::<Request<axum::body::Body>>::poll_ready(
            &mut service,
            &mut Context::from_waker(std::task::Waker::noop()),
        )
        .is_ready()
        .then_some(())
        .unwrap();
        assert_eq!(Reply::read(service.call(call("GET /").0).await.unwrap()).await.status, 429);
        rig.pass(secs(5)).await;
        let [first, duplicate] = slow;
        let gists = [first, duplicate, queued]
            .map(|reply| futures_util::FutureExt::now_or_never(reply).unwrap().unwrap().gist());
        assert_eq!(gists, ["200 2 created", "200 2 replayed", "200 3"]);
        assert_eq!(call("GET /").from("other").to(&service).await.gist(), "200 4");
    }
}

/// Not ready before the rig's first effect.
#[derive(Clone)]
struct Stuck(Rig);

impl<B> Service<Request<B>> for Stuck {
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = std::future::Ready<Result<Response<Body>, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        if self.0.effects() == 0 { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    fn call(&mut self, _: Request<B>) -> Self::Future {
        assert_ne!(self.0.effects(), 0, "called before it was ready");
        std::future::ready(Ok(Response::new("ran".into())))
    }
}

#[tokio::test(start_paused = true)]
async fn a_service_that_is_never_ready_times_out_and_stays_usable() {
    let rig = Rig::default();
    let service = rig.stack().build().unwrap().layer(Stuck(rig.clone()));
    let replies = [call("GET /").start(&service), keyed("").start(&service)];
    rig.pass(secs(30)).await;
    for reply in replies {
        assert_eq!(reply.await.unwrap().gist(), "408 timeout");
    }
    rig.effect();
    assert_eq!(keyed("").to(&service).await.gist(), "200 ran created");
}

#[tokio::test(start_paused = true)]
async fn a_buffer_between_the_layers_does_not_hide_the_commit_point() {
    let rig = Rig::default();
    let timeout =
        TimeoutLayer::server().clock(rig.clock.clone()).handler_commits("/").build().unwrap();
    let keys = rig.keys().build().unwrap();
    let service = ServiceBuilder::new().layer(timeout).buffer(4).layer(keys).service(rig.handler());
    for (script, gist) in
        [("40s commit effect", "408 timeout"), ("commit 40s effect", "200 1 created")]
    {
        let reply = keyed(script).start(&service);
        rig.pass(secs(40)).await;
        assert_eq!(reply.await.unwrap().gist(), gist);
    }
}

/// What a build without the feature `axum` sees of a request.
#[cfg(feature = "axum")]
fn without_the_feature(mut request: axum::extract::Request) -> axum::extract::Request {
    request.extensions_mut().remove::<axum::extract::OriginalUri>();
    request
}

#[cfg(feature = "axum")]
#[tokio::test]
async fn a_key_survives_a_deploy_that_turns_the_axum_feature_on_or_off() {
    let rig = Rig::default();
    let stack = rig.stack().build().unwrap();
    let api = rig.handler().layer(stack.clone());
    let with = Router::new().nest_service("/v1", api.clone()).fallback_service(api.clone());
    let blind = api.layer(tower::util::MapRequestLayer::new(without_the_feature));
    let without = Router::new().nest_service("/v1", blind);

    for (key, first, second) in [("on", &without, &with), ("off", &with, &without)] {
        let original = call("POST /v1/x").key(key).to(first).await;
        let replay = call("POST /v1/x").key(key).to(second).await;
        assert_eq!((replay.status, &replay.body), (original.status, &original.body), "{key}");
        assert!(!replay.headers.contains_key("steady-path"));
    }
    assert_eq!(rig.effects(), 2);

    // The same path at the root is another endpoint, whichever comes first.
    for (key, first, second) in [("a", "POST /x", "POST /v1/x"), ("b", "POST /v1/x", "POST /x")] {
        call(first).key(key).to(&with).await;
        assert_eq!(call(second).key(key).to(&with).await.gist(), "422 idempotency_key_reused");
    }

    // Version 0.1 with the feature stored the full path, as a layer around the whole router does.
    let original = call("POST /v1/x").key("old").to(&stack.layer(rig.handler())).await;
    assert_eq!(call("POST /v1/x").key("old").to(&with).await.body, original.body);
    assert_eq!(rig.effects(), 5);
}
