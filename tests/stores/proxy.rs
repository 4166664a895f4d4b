//! A loopback proxy that makes the network misbehave.

use std::sync::{Arc, Mutex};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

#[derive(Clone, Copy, PartialEq)]
pub enum Lose {
    Request,
    Reply,
}

#[derive(Default)]
struct Plan {
    is_silent: bool,
    cut: Option<(Lose, Vec<&'static str>)>,
    rewrite: Option<(&'static str, &'static str)>,
}

#[derive(Clone)]
pub struct Proxy {
    pub port: u16,
    plan: Arc<Mutex<Plan>>,
}

fn find(bytes: &[u8], text: &str) -> Option<usize> {
    bytes.windows(text.len()).position(|window| window == text.as_bytes())
}

impl Proxy {
    pub async fn to(server: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let proxy = Self { port: listener.local_addr().unwrap().port(), plan: Arc::default() };
        let accepting = proxy.clone();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(accepting.clone().relay(client, server));
            }
        });
        proxy
    }

    /// A connection that is used while this is on never answers again, and never closes.
    pub fn silence(&self, is_silent: bool) {
        self.plan.lock().unwrap().is_silent = is_silent;
    }

    /// Once a client has sent these texts in turn, its connection breaks at the last.
    pub fn cut(&self, lose: Lose, texts: &[&'static str]) {
        self.plan.lock().unwrap().cut = Some((lose, texts.to_vec()));
    }

    pub fn has_cut(&self) -> bool {
        self.plan.lock().unwrap().cut.is_none()
    }

    /// Replaces a text that clients send by a shorter one, padded with spaces.
    pub fn rewrite(&self, old: &'static str, new: &'static str) {
        self.plan.lock().unwrap().rewrite = Some((old, new));
    }

    async fn relay(self, mut client: TcpStream, server: u16) -> std::io::Result<()> {
        let mut server = TcpStream::connect(("127.0.0.1", server)).await?;
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut up, mut down, mut seen) = (vec![0; 1 << 16], vec![0; 1 << 16], 0);
        loop {
            let request = tokio::select! {
                len = client.read(&mut up) => &mut up[..len?],
                len = server.read(&mut down) => match len? {
                    0 => return Ok(()),
                    len => {
                        client.write_all(&down[..len]).await?;
                        continue;
                    }
                },
            };
            if self.plan.lock().unwrap().is_silent {
                std::future::pending::<()>().await;
            }
            let lose = self.inspect(request, &mut seen);
            if request.is_empty() || lose == Some(Lose::Request) {
                return Ok(());
            }
            server.write_all(request).await?;
            if lose == Some(Lose::Reply) {
                return server.read(&mut down).await.map(drop);
            }
        }
    }

    fn inspect(&self, request: &mut [u8], seen: &mut usize) -> Option<Lose> {
        let mut plan = self.plan.lock().unwrap();
        if let Some((old, new)) = plan.rewrite
            && let Some(at) = find(request, old)
        {
            request[at..][..old.len()].copy_from_slice(format!("{new:0$}", old.len()).as_bytes());
        }
        let (_, texts) = plan.cut.as_ref()?;
        *seen += usize::from(find(request, texts.get(*seen)?).is_some());
        let is_due = *seen == texts.len();
        plan.cut.take_if(|_| is_due).map(|(lose, _)| lose)
    }
}
