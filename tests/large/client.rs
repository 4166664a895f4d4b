//! A caller that sends large bodies, well or badly.

use std::io;

use axum::body::Body;
use bytes::Bytes;
use futures_util::stream::{self, Stream, StreamExt};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::client::legacy::{Client, connect::HttpConnector};
use hyper_util::rt::TokioExecutor;
use tokio::sync::oneshot;

use crate::server::Server;

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];
/// hyper's server takes 200 streams on one HTTP/2 connection.
const STREAMS_A_CONNECTION: usize = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Protocol {
    Http1,
    Http2,
    Grpc,
}

#[derive(Clone, Copy)]
pub enum Upload {
    Whole,
    LastByteDiffers,
    BreaksOff,
}

pub struct Caller {
    clients: Vec<Client<HttpConnector, Body>>,
    sent: std::cell::Cell<usize>,
    address: String,
    protocol: Protocol,
    name: &'static str,
}

impl Caller {
    pub fn new(server: &Server, protocol: Protocol, name: &'static str) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        let client = |_| {
            Client::builder(TokioExecutor::new())
                .http2_only(protocol != Protocol::Http1)
                .build(connector.clone())
        };
        let (clients, address) = ((0..11).map(client).collect(), server.address.clone());
        Self { clients, sent: 0.into(), address, protocol, name }
    }

    fn send(
        &self,
        path: &str,
        key: Option<&str>,
        size: u64,
        body: Body,
    ) -> hyper_util::client::legacy::ResponseFuture {
        let mut request =
            Request::post(format!("http://{}{path}", self.address)).header("x-api-key", self.name);
        request = match self.protocol {
            Protocol::Grpc => request.header("content-type", "application/grpc"),
            _ => request.header("content-length", size),
        };
        if let Some(key) = key {
            request = request.header("idempotency-key", key);
        }
        let client = &self.clients[self.sent.replace(self.sent.get() + 1) / STREAMS_A_CONNECTION];
        client.request(request.body(body).unwrap())
    }

    /// The response's headers and body as text, or the error.
    pub async fn upload(&self, key: &str, size: u64, upload: Upload) -> String {
        let last = match upload {
            Upload::Whole => Ok(Bytes::from_static(&[0])),
            Upload::LastByteDiffers => Ok(Bytes::from_static(&[1])),
            Upload::BreaksOff => Err(io::Error::other("broke off")),
        };
        let body = Body::from_stream(all_but_the_last_byte(size).chain(stream::iter([last])));
        match self.send("/upload", Some(key), size, body).await {
            Ok(response) => {
                let (head, body) = response.into_parts();
                format!("{:?} {:?}", head.headers, body.collect().await.unwrap().to_bytes())
            }
            Err(error) => error.to_string(),
        }
    }

    /// Returns once all but the last byte is sent, or the server has refused the rest.
    pub async fn stall(&self, key: usize, size: u64) -> impl Sized + use<> {
        let (sent, is_sent) = oneshot::channel();
        let stall = stream::once(async {
            let _ = sent.send(());
            std::future::pending().await
        });
        let body = Body::from_stream(all_but_the_last_byte(size).chain(stall));
        let response = self.send("/upload", Some(&key.to_string()), size, body);
        let mut response = Box::pin(response);
        tokio::select! {
            _ = is_sent => {}
            _ = &mut response => {}
        }
        response
    }

    pub async fn download(&self, key: Option<String>) -> Response<Incoming> {
        self.send("/download", key.as_deref(), 0, Body::empty()).await.unwrap()
    }
}

/// Of a body that is also one gRPC message.
fn all_but_the_last_byte(size: u64) -> impl Stream<Item = io::Result<Bytes>> {
    let prefix = Bytes::from([&[0][..], &(size as u32 - 5).to_be_bytes()].concat());
    let left = size as usize - 6;
    let zeros = (0..left)
        .step_by(ZEROS.len())
        .map(move |at| Bytes::from_static(&ZEROS[..ZEROS.len().min(left - at)]));
    stream::iter(std::iter::once(prefix).chain(zeros).map(Ok))
}
