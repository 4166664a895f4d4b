//! SQLite's files, and its handlers' transactions.

use std::error::Error;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use axum::Router;
use axum::routing::post;
use futures_util::future::join_all;
use http::{Response, StatusCode};
use sqlx::sqlite::SqliteConnectOptions;
use sqlx::{AssertSqlSafe, ConnectOptions, Executor, Row, SqliteConnection};
use tower_steady::store::{Action, Change, SqliteStore};
use tower_steady::{Limit, ManualClock, Quota, Store, Work};

use crate::app::{App, request, send, stack};
use crate::servers::Folder;
use crate::{HOUR, act, charge, claim, eventually, saved};

pub async fn connect(path: &Path) -> SqliteConnection {
    let options = SqliteConnectOptions::new().filename(path).busy_timeout(Duration::from_mins(1));
    options.connect().await.unwrap()
}

/// Runs statements, and returns the first column of their rows.
pub async fn ask(path: &Path, sql: &str) -> Vec<String> {
    let rows = connect(path).await.fetch_all(AssertSqlSafe(sql)).await.unwrap();
    rows.iter().map(|row| row.get_unchecked(0)).collect()
}

#[tokio::test]
async fn a_restarted_server_replays_its_keys_and_keeps_its_counts() {
    let folder = Folder::new();
    let start = async || {
        let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
        App::new(stack(store).limit(Limit::new("api", Quota::per_hour(600))))
    };
    let first = start().await.post("/plain", "me", "k").await;
    let restarted = start().await;
    let again = restarted.post("/plain", "me", "k").await;
    assert_eq!((again.body, restarted.runs()), (first.body, 0));
    assert_eq!(again.headers["x-ratelimit-remaining"], "598");
}

#[tokio::test(flavor = "multi_thread")]
async fn many_servers_create_one_file_at_once_and_count_exactly() {
    let (folder, charge) = (Folder::new(), charge());
    let stores = join_all((0..6).map(|_| SqliteStore::open(folder.path("steady.db")))).await;
    let stores = Vec::from_iter(stores.into_iter().map(Result::unwrap));
    let takes = (0..120).map(|turn| act(&stores[turn % 6], charge, Action::Take(1)));
    assert_eq!(join_all(takes).await.iter().filter(|standing| standing.fits).count(), 100);
}

#[tokio::test]
async fn its_files_are_private_and_synced_at_each_commit() {
    let folder = Folder::new();
    let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
    for name in ["steady.db", "steady.db-wal", "steady.db-limits"] {
        assert_eq!(folder.path(name).metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    let settings =
        "SELECT journal_mode || synchronous FROM pragma_journal_mode, pragma_synchronous";
    let settings = store.begin().await.unwrap().fetch_one(settings).await.unwrap();
    assert_eq!(settings.get::<&str, _>(0), "wal2");
}

#[tokio::test]
async fn a_batch_whose_log_cannot_be_synced_is_not_confirmed() {
    let folder = Folder::new();
    // SQLite puts the log beside the file that a link leads to.
    std::fs::write(folder.path("real.db"), "").unwrap();
    std::os::unix::fs::symlink(folder.path("real.db"), folder.path("steady.db")).unwrap();
    let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
    assert_eq!(store.claim(&claim()).await.unwrap(), None);
    for log in ["real.db-wal", "steady.db-limits-wal"] {
        std::fs::rename(folder.path(log), folder.path(&format!("moved-{log}"))).unwrap();
    }
    assert!(!store.claim(&claim()).await.unwrap_err().is_unsent());
    assert!(!store.charge(&[charge()]).await.unwrap_err().is_unsent());
}

/// A batch of only claims and results is one statement, which must refuse what the rules refuse.
#[tokio::test]
async fn a_batch_with_one_lost_key_stores_the_other_results_once() {
    let folder = Folder::new();
    let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
    let [ours, taken, never, new] = [(); 4].map(|()| claim());
    join_all([ours, taken].map(|claim| store.claim(&claim))).await;
    let thief = changed!(taken, token = !taken.token);
    let results = [ours, thief, never].map(|it| store.update(&it, &Change::Finish(saved(10))));
    let (stored, claimed) = tokio::join!(join_all(results), store.claim(&new));
    assert_eq!(Vec::from_iter(stored.into_iter().map(Result::unwrap)), [true, false, false]);
    assert_eq!((claimed.unwrap(), store.inspect(&never.key).await.unwrap()), (None, None));
    let shares = ask(&folder.path("steady.db"), "SELECT bytes FROM tower_steady_shares").await;
    assert_eq!(shares, ["529"]);
}

#[tokio::test]
async fn a_wrong_path_is_named() {
    let folder = Folder::new();
    std::fs::write(folder.path("text"), "not a database, and long enough to tell".repeat(9))
        .unwrap();
    for name in ["missing/steady.db", "text"] {
        let error = SqliteStore::open(folder.path(name)).await.unwrap_err().to_string();
        assert!(error.contains(name), "{error}");
    }
}

#[tokio::test]
async fn expired_rows_give_their_space_back() {
    let (folder, clock, kept) =
        (Folder::new(), ManualClock::new(), changed!(claim(), ttl = HOUR * 9));
    let path = folder.path("steady.db");
    let open = async || SqliteStore::builder(&path).clock(clock.clone()).open().await.unwrap();
    let store = open().await;
    for claims in (0..12).map(|_| Vec::from_iter((0..100).map(|_| claim()))).chain([vec![kept]]) {
        join_all(claims.iter().map(|claim| store.claim(claim))).await;
        join_all(claims.iter().map(|claim| store.update(claim, &Change::Finish(saved(8000)))))
            .await;
    }
    act(&store, charge(), Action::Take(1)).await;
    let size =
        || ["steady.db", "steady.db-wal"].map(|it| folder.path(it).metadata().unwrap().len());
    assert!(size().iter().sum::<u64>() > 9_000_000);

    // A store sweeps when it is first used, and then every ten seconds.
    clock.advance(HOUR * 2);
    let store = open().await;
    eventually("the file has shrunk", async || {
        store.inspect(&kept.key).await.unwrap().unwrap();
        size().iter().sum::<u64>() < 200_000
    })
    .await;
    assert_eq!(ask(&path, "SELECT bytes FROM tower_steady_shares").await, ["8519"]);
    let windows = "SELECT count(*) FROM tower_steady_windows";
    assert_eq!(ask(&folder.path("steady.db-limits"), windows).await, ["0"]);
}

#[tokio::test]
async fn limits_go_on_while_a_handler_holds_the_write_lock() {
    let folder = Folder::new();
    let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
    let _transaction = store.begin().await.unwrap();
    assert!(act(&store, charge(), Action::Take(1)).await.fits);
}

#[tokio::test]
async fn an_effect_and_its_replay_exist_together_or_not_at_all() {
    let folder = Folder::new();
    let path = folder.path("steady.db");
    let store = SqliteStore::open(&path).await.unwrap();
    ask(&path, "CREATE TABLE sales (id INTEGER PRIMARY KEY, after REFERENCES sales DEFERRABLE INITIALLY DEFERRED)").await;
    let steady = stack(store.clone()).handler_commits("POST /").build().unwrap();
    let handler = async move |headers: http::HeaderMap| {
        let mut sale = store.begin().await.unwrap();
        sale.execute("INSERT INTO sales (id) VALUES (1)").await.unwrap();
        _ = sale.execute(AssertSqlSafe(headers["trouble"].to_str().unwrap())).await;
        let response = Response::new(crate::unique().to_string());
        store.commit(sale, &response).await.map(|()| response).or(Err(StatusCode::BAD_GATEWAY))
    };
    let router = Router::new().route("/", post(handler)).layer(steady);
    let buy = async |key: &str, trouble: &str| {
        let mut request = request("POST", "/", b"me", key);
        request.headers_mut().insert("trouble", trouble.parse().unwrap());
        let reply = send(&router, request).await;
        (reply.status, ask(&path, "DELETE FROM sales RETURNING id").await.len(), reply.body)
    };
    for (key, trouble) in [
        ("constraint", "INSERT INTO sales VALUES (2, 3)"),
        ("rolled-back", "INSERT OR ROLLBACK INTO sales (id) VALUES (1)"),
        ("lost", "DELETE FROM tower_steady_records"),
    ] {
        assert!(matches!(buy(key, trouble).await, (502, 0, _)), "{key}");
        let (retry, again) = (buy(key, "SELECT 1").await, buy(key, "SELECT 1").await);
        assert_eq!((retry.0, retry.1, again), (200, 1, (200, 0, retry.2)), "{key}");
    }
    assert!(matches!(buy("", "SELECT 1").await, (200, 1, _)));
}

#[tokio::test]
async fn a_commit_point_inside_a_transaction_names_the_fix_and_holds_up_nobody() {
    let folder = Folder::new();
    let store = SqliteStore::open(folder.path("steady.db")).await.unwrap();
    let steady = stack(store.clone()).handler_commits("POST /{order}").build().unwrap();
    let handler = async move |axum::extract::Path(order): axum::extract::Path<String>| {
        let (work, transaction) = (Work::current(), store.begin().await.unwrap());
        let passed = match &*order {
            "inside" => work.commit().await,
            "together" => store.commit(transaction, &Response::new("")).await,
            "after-commit" => transaction.commit().await.map(|()| work.commit()).unwrap().await,
            _ => {
                drop(transaction);
                work.commit().await
            }
        };
        passed.map_err(|error| (StatusCode::BAD_GATEWAY, error.source().unwrap().to_string()))
    };
    let router = Router::new().route("/{order}", post(handler)).layer(steady);
    let paths = ["/inside", "/together", "/after-commit", "/after-drop"];
    let requests = (0..16).map(|key| request("POST", paths[key % 4], b"me", &key.to_string()));
    for (key, reply) in join_all(requests.map(|it| send(&router, it))).await.iter().enumerate() {
        let body = String::from_utf8_lossy(reply.body.as_ref().unwrap());
        let expected = if key % 4 == 0 { (502, true) } else { (200, false) };
        assert_eq!((reply.status, body.contains("`SqliteStore::commit`")), expected, "{body}");
    }
    // Nothing happened, so the key is free.
    assert_eq!(send(&router, request("POST", "/together", b"me", "0")).await.status, 200);
}
