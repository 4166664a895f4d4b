//! The client stack as reqwest middleware.

use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use http::{Extensions, HeaderMap, Request, Response, StatusCode, Uri};
use http_body::{Body as _, Frame};
use http_body_util::StreamBody;
use reqwest::{ResponseBuilderExt, Url};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Error, Middleware};
use tower::service_fn;

use super::client::ClientStack;
use crate::body::Body;
use crate::call::{Call, CallError, Detached, Evidence, Fault, Next, Step};
use crate::heap::{BoxError, boxed};

impl ClientStack {
    /// Puts the stack around a reqwest client. If you use reqwest-middleware already, pass the stack
    /// to its `with` instead; all then works but resuming a download, which needs the client itself.
    ///
    /// A response has its [`Report`](crate::Report) in its extensions, and [`CallError::find`](crate::CallError::find)
    /// looks into an error. `with_extension` sets the policies of one request.
    ///
    /// ```no_run
    /// # async fn run() -> Result<(), Box<dyn std::error::Error>> {
    /// let client = tower_steady::ClientStack::builder().build()?.reqwest(reqwest::Client::new());
    /// let response = client.put("http://localhost:3000/note").json(&"hello").send().await?;
    /// # Ok(()) }
    /// ```
    pub fn reqwest(&self, client: reqwest::Client) -> ClientWithMiddleware {
        ClientBuilder::new(client.clone()).with(WithClient(self.clone(), client)).build()
    }
}

struct WithClient(ClientStack, reqwest::Client);

// These are what `async_trait` writes, less the second copy of the request that it keeps.
impl Middleware for WithClient {
    fn handle<'a: 'f, 'b: 'f, 'c: 'f, 'f>(
        &'a self,
        request: reqwest::Request,
        extensions: &'b mut Extensions,
        next: reqwest_middleware::Next<'c>,
    ) -> Handling<'f> {
        handle(&self.0, Some(&self.1), request, extensions, next)
    }
}

impl Middleware for ClientStack {
    fn handle<'a: 'f, 'b: 'f, 'c: 'f, 'f>(
        &'a self,
        request: reqwest::Request,
        extensions: &'b mut Extensions,
        next: reqwest_middleware::Next<'c>,
    ) -> Handling<'f> {
        handle(self, None, request, extensions, next)
    }
}

type Handling<'a> = Pin<Box<dyn Future<Output = Result<reqwest::Response, Error>> + Send + 'a>>;

fn handle<'a>(
    stack: &'a ClientStack,
    client: Option<&'a reqwest::Client>,
    mut request: reqwest::Request,
    extensions: &'a mut Extensions,
    next: reqwest_middleware::Next<'a>,
) -> Handling<'a> {
    let Ok(uri) = request.url().as_str().parse() else {
        // reqwest cannot send it either, and has an error to say so.
        return next.run(request, extensions);
    };
    let (body, (mut head, ())) = (request.body_mut().take(), Request::new(()).into_parts());
    (head.method, head.uri) = (request.method().clone(), uri);
    (head.headers, head.extensions) = (std::mem::take(request.headers_mut()), extensions.clone());
    let has_body = body.is_some();
    let mut rest = boxed(|| Rest { template: request, has_body, extensions, next, client });
    let body = body.map(from_reqwest_body).unwrap_or_default();
    let mut call = Call::new(Request::from_parts(head, body));
    // A client's `default_headers` cannot be seen from here.
    call.context.transport = stack.id;
    Box::into_pin(boxed(|| async move {
        if let Err(error) = stack.steps.run(&mut call, &mut *rest).await {
            return Err(to_reqwest_error(error.with_report(&call.report), rest.template.url()));
        }
        // Even a plain one, as reqwest's response is of no use to `Report::of`.
        call.attach_report();
        Ok(call.into_response().map(to_reqwest_body).into())
    }))
}

/// The middleware after the stack, and the client.
struct Rest<'a> {
    /// The request without its headers and its body, which the call has.
    template: reqwest::Request,
    has_body: bool,
    extensions: &'a mut Extensions,
    next: reqwest_middleware::Next<'a>,
    client: Option<&'a reqwest::Client>,
}

impl Rest<'_> {
    fn start(&mut self, call: &mut Call, body: Body) -> Handling<'_> {
        let (headers, body) = (call.next_headers(), self.has_body.then_some(body));
        let request = to_reqwest(&self.template, call.replica(), headers, body);
        self.next.clone().run(request, self.extensions)
    }
}

impl Next for Rest<'_> {
    type Error = CallError;

    async fn send(&mut self, call: &mut Call) -> Result<(), CallError> {
        let body = call.body.play();
        let mut is_stream = !body.is_in_memory();
        let mut sending = self.start(call, body);
        loop {
            let response = sending.await.map_err(to_call_error)?;
            let is_redirect = matches!(
                response.status(),
                StatusCode::TEMPORARY_REDIRECT | StatusCode::PERMANENT_REDIRECT
            );
            // Many bytes go as a stream to show their progress, but reqwest redirects only bytes.
            match call.body.bytes().filter(|_| is_redirect && is_stream).cloned() {
                Some(data) => (sending, is_stream) = (self.start(call, Body::full(data)), false),
                None => {
                    call.receive(from_reqwest(response));
                    return Ok(());
                }
            }
        }
    }

    fn detach(&self) -> Option<Detached> {
        let (client, has_body) = (self.client?.clone(), self.has_body);
        let template = std::sync::Arc::new(self.template.try_clone()?);
        Some(Detached::new(service_fn(move |request: Request<Body>| {
            let (head, body) = request.into_parts();
            let body = has_body.then_some(body);
            let sending =
                client.execute(to_reqwest(&template, Some(&head.uri), head.headers, body));
            async { sending.await.map(from_reqwest).map_err(|error| to_call_error(error.into())) }
        })))
    }
}

/// Bytes stay bytes both ways, because reqwest follows a 307 or 308 only with those.
fn from_reqwest_body(mut body: reqwest::Body) -> Body {
    if body.as_bytes().is_none() {
        return Body::new(body);
    }
    match poll_once(&mut body) {
        Some(Ok(frame)) => frame.into_data().unwrap_or_default().into(),
        _ => Body::new(body),
    }
}

fn to_reqwest_body(body: Body) -> reqwest::Body {
    body.into_bytes().map_or_else(reqwest::Body::wrap, Into::into)
}

fn poll_once(body: &mut reqwest::Body) -> Option<reqwest::Result<Frame<bytes::Bytes>>> {
    let poll = Pin::new(body).poll_frame(&mut Context::from_waker(Waker::noop()));
    if let Poll::Ready(frame) = poll { frame } else { None }
}

/// A request like `template`. It goes to `moved`, if that is set.
fn to_reqwest(
    template: &reqwest::Request,
    moved: Option<&Uri>,
    headers: HeaderMap,
    body: Option<Body>,
) -> reqwest::Request {
    let mut request = template.try_clone().expect("only a body keeps a request from being cloned");
    if let Some(url) = moved.and_then(|uri| uri.to_string().parse().ok()) {
        *request.url_mut() = url;
    }
    (*request.headers_mut(), *request.body_mut()) = (headers, body.map(to_reqwest_body));
    request
}

/// The conversion drops the final URL unless it rides as an extension.
fn from_reqwest(response: reqwest::Response) -> Response<Body> {
    let url = response.url().clone();
    let (mut parts, body) = Response::from(response).into_parts();
    let mut carrier = Response::builder();
    carrier.extensions_mut().into_iter().for_each(|it| std::mem::swap(it, &mut parts.extensions));
    parts.extensions = carrier.url(url).extensions_mut().map(std::mem::take).unwrap_or_default();
    Response::from_parts(parts, Body::new(body))
}

fn to_call_error(mut error: Error) -> CallError {
    // reqwest's errors print their URL, whose query may hold a credential.
    error.url_mut().into_iter().for_each(|url| url.set_query(None));
    let error: BoxError = match error {
        Error::Reqwest(error) => error.into(),
        other => other.into(),
    };
    // reqwest follows redirects unseen, so a failed connection may be the second of an attempt.
    let fault = Fault::of(&*error, Evidence::NONE);
    CallError::transport(error, fault)
}

/// Gives an error the form in which reqwest's own tests of it hold.
///
/// `is_timeout` and `is_connect` look through a `reqwest::Error`'s sources, where the `CallError` can
/// be too. The only public way to make one with a source is to have a body fail with it. Its
/// message is then fixed but for the URL, so the cause goes in the URL's fragment.
fn to_reqwest_error(error: CallError, url: &Url) -> Error {
    let own = std::error::Error::source(&error).and_then(|it| it.downcast_ref::<reqwest::Error>());
    if own.is_some_and(|own| own.is_builder() || own.is_redirect()) {
        return error
            .into_source::<reqwest::Error>()
            .map_or_else(Error::middleware, Error::Reqwest);
    }
    if !(error.is_timeout() || own.is_some_and(reqwest::Error::is_connect)) {
        return Error::middleware(error);
    }
    let mut url = url.clone();
    url.set_query(None);
    url.set_fragment(Some(if error.is_timeout() { "timed-out" } else { "connection-failed" }));
    let failure = std::future::ready(Err::<Frame<bytes::Bytes>, _>(error));
    let mut body = reqwest::Body::wrap(StreamBody::new(futures_util::stream::once(failure)));
    let Some(Err(error)) = poll_once(&mut body) else { unreachable!("the body fails at once") };
    Error::Reqwest(error.with_url(url))
}
