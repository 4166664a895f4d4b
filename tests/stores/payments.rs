//! A response committed in the handler's own transaction.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use axum::Router;
use axum::extract::Path;
use futures_util::FutureExt;
use http::{Response, StatusCode};
use serde_json::{Value, json};
use sqlx::{Connection, Executor};
use tokio::runtime::Runtime;
use tower_steady::store::PostgresStore;
use tower_steady::{Reason, Work};

use crate::app::{Reply, request, send, stack};
use crate::proxy::{Lose, Proxy};
use crate::servers::{Folder, Postgres, Process, free_port, pool, postgres_url};
use crate::sqlite;

#[derive(Default)]
struct Tally {
    /// Each order with the id that its client was given.
    paid: BTreeSet<String>,
    cut_off: usize,
    replayed: usize,
}

/// Pays one order after another, each until it is told that it was paid.
async fn client(number: usize, port: u16, is_over: Arc<AtomicBool>) -> Tally {
    let mut rng = fastrand::Rng::with_seed(number as u64);
    let (client, mut tally) =
        (reqwest::Client::builder().no_proxy().build().unwrap(), Tally::default());
    loop {
        let order = format!("{number}-{}", tally.paid.len());
        let request = client.post(format!("http://127.0.0.1:{port}/payments")).bearer_auth(number);
        let request =
            request.header("idempotency-key", &order).json(&json!({ "order": order, "cents": 5 }));
        let answer = async {
            let response = request.send().await?;
            let is_replay =
                response.headers().get("idempotency-status").is_some_and(|it| it == "replayed");
            reqwest::Result::Ok((response.status().as_u16(), is_replay, response.text().await?))
        };
        match answer.await {
            Ok((201, is_replay, body)) => {
                tally.paid.insert(format!("{order} {}", body.parse::<Value>().unwrap()["id"]));
                tally.replayed += usize::from(is_replay);
                if is_over.load(Relaxed) {
                    return tally;
                }
                continue;
            }
            Ok((503, ..)) => {}
            Ok((409, _, body)) if body.contains("idempotency_in_progress") => {}
            Ok(other) => panic!("{order}: {other:?}"),
            Err(error) => tally.cut_off += usize::from(!error.is_connect()),
        }
        tokio::time::sleep(Duration::from_millis(rng.u64(5..40))).await;
    }
}

const PAYMENTS: &str = "SELECT order_id || ' ' || id FROM payments";

#[test]
fn every_payment_exists_once_after_a_hundred_kills_on_sqlite() {
    let (runtime, folder) = (Runtime::new().unwrap(), Folder::new());
    let path = folder.path("shop.db");
    survives_kills(&runtime, &format!("sqlite://{}", path.display()), sqlite::ask(&path, PAYMENTS));
}

#[test]
fn every_payment_exists_once_after_a_hundred_kills_behind_pgbouncer() {
    let runtime = Runtime::new().unwrap();
    let postgres = runtime.block_on(Postgres::start());
    let (port, _bouncer) = runtime.block_on(postgres.bouncer());
    survives_kills(&runtime, &postgres_url(port), postgres.ask(PAYMENTS));
}

#[test]
fn every_payment_exists_once_after_a_hundred_kills_on_postgres() {
    let runtime = Runtime::new().unwrap();
    let postgres = runtime.block_on(Postgres::start());
    survives_kills(&runtime, &postgres_url(postgres.port), postgres.ask(PAYMENTS));
}

fn survives_kills(runtime: &Runtime, store: &str, payments: impl Future<Output = Vec<String>>) {
    let port = free_port();
    // How deep a test lies in the profile's folder is Cargo's own business.
    let test = std::env::current_exe().unwrap();
    let program = test.ancestors().map(|it| it.join("examples/payments")).find(|it| it.is_file());
    let program = program.expect("build the example first, as `cargo test` without `--test` does");
    let start = || {
        let mut command = Command::new(&program);
        command.args(["--lease", "300ms", "--listen", &format!("127.0.0.1:{port}")]);
        command.args(["--store", store]).stdout(Stdio::piped());
        let mut server = Process::start(&mut command, "KILL");
        let mut line = String::new();
        BufReader::new(server.child.stdout.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.starts_with("listening on"), "the server did not start");
        server
    };

    let is_over = Arc::new(AtomicBool::new(false));
    let clients =
        Vec::from_iter((0..6).map(|number| runtime.spawn(client(number, port, is_over.clone()))));
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let _server = start();
        std::thread::sleep(Duration::from_micros(rng.u64(10_000..150_000)));
    }
    let _server = start();
    is_over.store(true, Relaxed);
    let all = async { futures_util::future::try_join_all(clients).await.unwrap() };
    let tallies = runtime
        .block_on(async { tokio::time::timeout(Duration::from_secs(60), all).await })
        .unwrap();

    let rows = runtime.block_on(payments);
    let told: BTreeSet<_> = tallies.iter().flat_map(|tally| &tally.paid).collect();
    let [cut_off, replayed] = [|it: &Tally| it.cut_off, |it: &Tally| it.replayed]
        .map(|count| tallies.iter().map(count).sum::<usize>());
    println!(
        "{} payments, {cut_off} requests cut off, {replayed} answered by a replay",
        rows.len()
    );
    let rows = BTreeSet::from_iter(&rows);
    assert_eq!(&rows ^ &told, BTreeSet::new());
    assert!(cut_off >= 50, "the kills missed the requests");
}

struct Shop {
    postgres: Postgres,
    proxy: Proxy,
    router: Router,
    /// The next run of the handler goes wrong, in the way that its path says.
    is_troubled: Arc<AtomicBool>,
}

impl Shop {
    async fn open() -> Self {
        let postgres = Postgres::start().await;
        postgres.ask("CREATE TABLE sales (id serial, once int UNIQUE INITIALLY DEFERRED)").await;
        let (proxy, is_troubled) =
            (Proxy::to(postgres.port).await, Arc::new(AtomicBool::new(false)));
        let pool = pool(proxy.port).await;
        let store = PostgresStore::connect(pool.clone()).await.unwrap();
        let steady = stack(store.clone()).handler_commits("POST /{trouble}").build().unwrap();
        let flag = is_troubled.clone();
        let handler = async move |Path(trouble): Path<String>| {
            let trouble = if flag.swap(false, Relaxed) { &*trouble } else { "" };
            let mut sale = pool.begin().await.unwrap();
            sale.execute("INSERT INTO sales DEFAULT VALUES").await.unwrap();
            let response = Response::new(crate::unique().to_string());
            match trouble {
                "constraint" => {
                    _ = sale.execute("INSERT INTO sales (once) VALUES (1), (1)").await.unwrap()
                }
                "aborted" => _ = sale.execute("SELECT 1 / 0").await.unwrap_err(),
                "lapsed" => {
                    _ = pool
                        .execute("DELETE FROM tower_steady_records WHERE phase = 'leased'")
                        .await
                        .unwrap()
                }
                "secret" => Work::current().keep_secret(),
                _ => {}
            }
            let is_committed = match trouble {
                "savepoint" => store.commit(sale.begin().await.unwrap(), &response).await.is_ok(),
                "dropped" => store.commit(sale, &response).now_or_never().is_some(),
                _ => store.commit(sale, &response).await.is_ok(),
            };
            if is_committed { Ok(response) } else { Err(StatusCode::INTERNAL_SERVER_ERROR) }
        };
        let router = Router::new().route("/{trouble}", axum::routing::post(handler)).layer(steady);
        Self { postgres, proxy, router, is_troubled }
    }

    async fn buy(&self, trouble: &str, key: &str) -> Reply {
        send(&self.router, request("POST", &format!("/{trouble}"), b"me", key)).await
    }

    /// Counts the sales since the last count.
    async fn sales(&self) -> usize {
        self.postgres.ask("DELETE FROM sales RETURNING id").await.len()
    }
}

#[tokio::test]
async fn an_effect_and_its_replay_exist_together_or_not_at_all() {
    let shop = Shop::open().await;
    for trouble in
        ["constraint", "aborted", "lapsed", "savepoint", "dropped", "unsent", "unanswered"]
    {
        shop.is_troubled.store(true, Relaxed);
        match trouble {
            "unsent" => shop.proxy.cut(Lose::Request, &["INSERT INTO sales", "COMMIT\0"]),
            "unanswered" => shop.proxy.cut(Lose::Reply, &["INSERT INTO sales", "COMMIT\0"]),
            _ => {}
        }
        let is_sold = usize::from(trouble == "unanswered");
        assert_eq!(
            (shop.buy(trouble, trouble).await.status, shop.sales().await),
            (500, is_sold),
            "{trouble}"
        );
        let (retry, again) = (shop.buy(trouble, trouble).await, shop.buy(trouble, trouble).await);
        assert_eq!(
            (retry.status, retry.body, shop.sales().await),
            (200, again.body, 1 - is_sold),
            "{trouble}"
        );
    }

    shop.is_troubled.store(true, Relaxed);
    assert_eq!(shop.buy("secret", "secret").await.status, 200);
    assert_eq!(
        (shop.buy("secret", "secret").await.reason, shop.sales().await),
        (Some(Reason::ResponseNotStored), 1)
    );

    assert_eq!((shop.buy("keyless", "").await.status, shop.sales().await), (200, 1));
    shop.is_troubled.store(true, Relaxed);
    assert_eq!((shop.buy("aborted", "").await.status, shop.sales().await), (500, 0));

    // Only the response whose commit went unanswered is missing from its caller's share.
    let uncounted = "SELECT id FROM tower_steady_records WHERE size = 0 AND head IS NOT NULL";
    assert_eq!(shop.postgres.ask(uncounted).await.len(), 1);
}
