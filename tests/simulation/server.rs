//! A hyper server with the server stack, around a handler that misbehaves in every permitted way.

use std::cell::RefCell;
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::sync::Arc;

use axum::body::Body;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, DATE};
use http::{Extensions, Request, Response, StatusCode};
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::task::spawn_local;
use tokio::time::sleep;
use tower::limit::ConcurrencyLimit;
use tower::load_shed::{LoadShed, error::Overloaded};
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceExt};
use tower_steady::rate_limit::Outage;
use tower_steady::{
    Caller, Clock, HttpBody, IdempotencyLayer, Inner, KeyPolicy, Limit, Quota, ServerStack,
    TimeoutLayer, Work, idempotency,
};
use turmoil::net::TcpListener;

use crate::link::{Link, Remote};
use crate::world::*;

type App<B = Incoming> = BoxCloneService<Request<B>, Response<Body>, BoxError>;
pub type Keys = IdempotencyLayer;

/// A receipt of more lines than this is too large to store.
const MAX_LINES: usize = 40;

pub fn caller() -> Caller {
    Caller::header("x-api-key")
}

/// The handler inside its layers, and the layer that knows of background work.
fn app(world: &Arc<World>, link: Link, clock: Skewed) -> (App, Keys) {
    let outage = if world.is_outage_closed { Outage::Closed } else { Outage::Local };
    let link = Arc::new(link);
    let marked = Route::ALL.into_iter().filter(|route| route.is_marked()).map(Route::line);
    let marked: tower_steady::Route = marked.collect();
    let unlimited = ServerStack::builder(caller())
        .clock(clock)
        .store(link.clone())
        .store_timeout(STORE_TIMEOUT)
        .timeout(|timeouts| timeouts.policy(TIMEOUT))
        .idempotency(key_policies);
    let mut stack = unlimited
        .clone()
        .limit(Limit::new("api", Quota::new(LIMIT, WINDOW)))
        .rate_limit(|limits| limits.outage(outage))
        .handler_commits(Route::MarkedKeyless.line());
    let mut keys = key_policies(IdempotencyLayer::server(caller()));

    let nested = unlimited.clone().handler_commits("/nested-marked").build().unwrap();
    let nested = boxed(nested.layer(tower::service_fn(nested_handler)));
    let handler = handler(world.clone(), nested).map_err(BoxError::from);
    let mut inner = match world.shedding {
        None => boxed(handler),
        Some(Shedding::ByTower) => boxed(LoadShed::new(ConcurrencyLimit::new(handler, 2))),
        Some(Shedding::ByTheStack) => {
            stack = stack.shed_load();
            boxed(ConcurrencyLimit::new(handler, 2))
        }
    };
    if world.is_doubled && world.shedding.is_none() {
        let world = world.clone();
        let noted = inner.map_request(move |request| {
            world.note(Event::Doubled);
            request
        });
        inner = boxed(unlimited.handler_commits(marked).build().unwrap().layer(noted));
        keys = keys.handler_commits(Route::MarkedKeyless.line());
    } else {
        (stack, keys) = (stack.handler_commits(marked.clone()), keys.handler_commits(marked));
    }

    let stack = stack.build().unwrap();
    if !world.is_reversed || world.shedding.is_some() {
        return (boxed(stack.layer(inner)), stack.idempotency().clone());
    }
    let keys = keys.clock(clock).store(link).store_timeout(STORE_TIMEOUT).build().unwrap();
    let timeout = TimeoutLayer::server().clock(clock).policy(TIMEOUT).build().unwrap();
    let inner = inner.map_request(|request: Request<_>| request.map(tower_steady::Body::new));
    (boxed((stack.rate_limit(), &keys, timeout).layer(inner)), keys)
}

fn key_policies(
    builder: idempotency::server::IdempotencyBuilder,
) -> idempotency::server::IdempotencyBuilder {
    let writes = KeyPolicy::required().max_response_bytes(4 * MAX_LINES);
    let reads = writes.clone().wait_for_first().binds(|status| status.is_success());
    builder
        .lease(LEASE)
        .route([Route::Keyed.line(), Route::Marked.line()], writes)
        .route(Route::Paid.line(), reads)
}

fn boxed<R, B: HttpBody>(
    app: impl Inner<Request<R>, Response = Response<B>, Error = BoxError>,
) -> App<R> {
    BoxCloneService::new(app.map_response(|response| response.map(Body::new)))
}

/// Runs one process of a server. `newest` holds its idempotency layer, or its predecessor's.
pub async fn serve(
    world: Arc<World>,
    remote: Arc<Remote>,
    server: usize,
    newest: Rc<RefCell<Option<Keys>>>,
) -> turmoil::Result {
    // A server that is starting again refuses connections for a while.
    if newest.take().is_some() {
        sleep(world.millis(0..800)).await;
    }
    let (clock, is_http2) = (world.clock(world.rate()), world.is_http2);
    let (app, keys) = app(&world, remote.link(server), clock);
    newest.replace(Some(keys));
    // Stands for a proxy that loses things, and keeps the journal.
    let service = hyper::service::service_fn(move |request: Request<Incoming>| {
        let (world, remote, mut app) = (world.clone(), remote.clone(), app.clone());
        async move {
            if world.strikes(Fault::LostRequest, 0.1) {
                return Err(io::Error::other("lost"));
            }
            app.ready().await.map_err(io::Error::other)?;
            let (attempt, response) = (attempt(&world, &request), app.call(request));
            let is_counted = world.is_outage_closed || remote.is_counting_for(server);
            world.note(Event::Arrived { attempt, server, is_counted });
            let mut response = response.await.map_err(|error| {
                if error.is::<Overloaded>() {
                    world.note(Event::Shed);
                }
                io::Error::other(error)
            })?;
            let (status, refusal) =
                (response.status().into(), response.extensions().get().cloned());
            world.note(Event::Answered { attempt, status, refusal });
            if world.strikes(Fault::LostResponse, 0.3) {
                return Err(io::Error::other("lost"));
            }
            // hyper would write the real date.
            let date = httpdate::fmt_http_date(clock.wall());
            response.headers_mut().insert(DATE, date.parse().unwrap());
            Ok(response)
        }
    });
    let listener = TcpListener::bind((Ipv4Addr::UNSPECIFIED, 80)).await?;
    loop {
        let (io, service) = (TokioIo::new(listener.accept().await?.0), service.clone());
        // A crash drops local tasks, and so closes their sockets, in the same order every time.
        if is_http2 {
            spawn_local(http2::Builder::new(TokioExecutor::new()).serve_connection(io, service));
        } else {
            spawn_local(http1::Builder::new().serve_connection(io, service));
        }
    }
}

fn attempt<B>(world: &World, request: &Request<B>) -> Attempt {
    let id: usize = request.headers()["x-attempt"].to_str().unwrap().parse().unwrap();
    world.attempts.lock()[id]
}

fn handler(
    world: Arc<World>,
    nested: App<Body>,
) -> impl Inner<Request<tower_steady::Body>, Response = Response<Body>, Error = io::Error> {
    tower::service_fn(move |request| handle(world.clone(), nested.clone(), request))
}

/// Says all that it can of its own request, none of which may reach the one that made it.
async fn nested_handler(_: Request<tower_steady::Body>) -> Result<Response<Body>, BoxError> {
    let _ = Work::current().commit().await;
    Work::current().nothing_happened();
    Work::current().keep_secret();
    Ok(status(404))
}

/// Now and then makes a request in process, with or without the handler's own extensions.
async fn nest(world: &World, nested: App<Body>, extensions: &Extensions) {
    if world.chance(0.2) {
        world.note(Event::Nested);
        let request = Request::post(world.pick(&["/nested", "/nested-marked"]));
        let mut request = request.body(Body::empty()).unwrap();
        if world.chance(0.5) {
            *request.extensions_mut() = extensions.clone();
        }
        nested.oneshot(request).await.unwrap();
    }
}

async fn handle(
    world: Arc<World>,
    nested: App<Body>,
    request: Request<tower_steady::Body>,
) -> io::Result<Response<Body>> {
    let (attempt, extensions) = (attempt(&world, &request), request.into_parts().0.extensions);
    world.note(Event::Started(attempt));
    let work = Work::current();
    nest(&world, nested.clone(), &extensions).await;
    dawdle(&world).await?;
    if world.chance(0.1) {
        return Ok(status(world.pick(&[429, 500])));
    }
    if world.chance(0.1) {
        work.nothing_happened();
        // On a marked route it may yet think again, as the commit comes later.
        if !attempt.order.route.is_marked() || world.chance(0.5) {
            return Ok(status(503));
        }
    }
    let charging = charge(world.clone(), work, attempt);
    let is_charged = if attempt.order.route.is_marked() && world.chance(0.2) {
        // A task of the handler's outlives it if it is cancelled, fails or stops waiting.
        let (pause, will_wait) = (world.millis(0..400), world.chance(0.6));
        let task = tokio::spawn(async move {
            sleep(pause).await;
            charging.await
        });
        dawdle(&world).await?;
        if !will_wait {
            return Ok(status(world.pick(&[429, 500])));
        }
        task.await?
    } else {
        charging.await
    };
    if !is_charged {
        return Ok(status(503));
    }
    nest(&world, nested, &extensions).await;
    dawdle(&world).await?;
    Ok(if world.chance(0.05) { status(500) } else { receipt(&world, attempt) })
}

async fn charge(world: Arc<World>, work: Work, attempt: Attempt) -> bool {
    let commits = attempt.order.route.is_marked() && !world.has(Sabotage::NoCommitPoint);
    if commits && work.commit().await.is_err() {
        return false;
    }
    if !world.has(Sabotage::EmptySuccess) {
        world.note(Event::Effect(attempt));
    }
    true
}

/// Takes no time, some, or about as long as the timeout, and may then panic or fail.
async fn dawdle(world: &World) -> io::Result<()> {
    match world.number(0..10) {
        0..4 => {}
        4..6 => sleep(world.millis(0..200)).await,
        6..8 => sleep(world.millis(200..1500)).await,
        _ => sleep(world.millis(1500..2600)).await,
    }
    if world.strikes(Fault::Panic, 0.06) {
        // Unlike `panic!`, this prints nothing.
        std::panic::resume_unwind(Box::new("the handler panics"));
    }
    if world.chance(0.02) { Err(io::Error::other("the handler fails")) } else { Ok(()) }
}

fn status(status: u16) -> Response<Body> {
    let mut response = Response::default();
    *response.status_mut() = StatusCode::from_u16(status).unwrap();
    response
}

/// A success: whole or streamed, of known length or not, and now and then too large or broken.
fn receipt(world: &World, attempt: Attempt) -> Response<Body> {
    let receipt =
        Receipt { attempt: attempt.id, lines: world.pick(&[1, 3, 3, 3, 12, 12, MAX_LINES + 1]) };
    let mut response =
        Response::builder().header("x-receipt", receipt.attempt).header("x-lines", receipt.lines);
    if world.chance(0.6) {
        return response.body(receipt.text().into()).unwrap();
    }
    if world.chance(0.5) {
        response = response.header(CONTENT_LENGTH, receipt.text().len());
    }
    let pause = world.millis(0..1200) / receipt.lines as u32;
    let breaks_at = world.chance(0.15).then(|| world.index(receipt.lines));
    let lines = stream::iter(0..receipt.lines).then(move |line| async move {
        sleep(pause).await;
        if breaks_at == Some(line) { Err("the body breaks") } else { Ok(receipt.line(line)) }
    });
    response.body(Body::from_stream(lines)).unwrap()
}
