//! A payment and the response that its key replays are committed in one transaction.

use std::error::Error;
use std::time::Duration;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use http::header::CONTENT_TYPE;
use http::{Response, StatusCode};
use serde_json::{Value, json};
use sqlx::PgPool;
use tower_steady::store::PostgresStore;
use tower_steady::{Caller, KeyPolicy, ServerStack, Work};

/// Nothing here stops a duplicate: that is left to the key.
const TABLE: &str = "SELECT pg_advisory_xact_lock(hashtext('payments'));
    CREATE TABLE IF NOT EXISTS payments (id bigserial PRIMARY KEY, order_id text, cents bigint)";

pub async fn app(url: &str, lease: Duration) -> Result<(Router, ServerStack), Box<dyn Error>> {
    let pool = PgPool::connect(url).await?;
    sqlx::raw_sql(TABLE).execute(&pool).await?;
    let store = PostgresStore::connect(pool.clone()).await?;

    // Any bearer token will do here. A real server authenticates outside this layer.
    let steady = ServerStack::builder(Caller::bearer())
        .store(store.clone())
        .handler_commits("POST /payments")
        .idempotency(|keys| keys.policy(KeyPolicy::required()).lease(lease))
        .build()?;
    let app = Router::new().route("/payments", post(pay)).with_state((pool, store));
    Ok((app.layer(steady.clone()), steady))
}

async fn pay(
    State((pool, store)): State<(PgPool, PostgresStore)>,
    Json(payment): Json<Value>,
) -> Result<Response<String>, (StatusCode, &'static str)> {
    let (Some(order), Some(cents @ 1..)) = (payment["order"].as_str(), payment["cents"].as_i64())
    else {
        return Err((StatusCode::BAD_REQUEST, "give an `order` and a positive number of `cents`"));
    };
    let mut transaction = pool.begin().await.map_err(try_again)?;
    let id: i64 =
        sqlx::query_scalar("INSERT INTO payments (order_id, cents) VALUES ($1, $2) RETURNING id")
            .bind(order)
            .bind(cents)
            .fetch_one(&mut *transaction)
            .await
            .map_err(try_again)?;
    let response = Response::builder()
        .status(StatusCode::CREATED)
        .header(CONTENT_TYPE, "application/json")
        .body(json!({ "id": id, "order": order, "cents": cents }).to_string())
        .map_err(try_again)?;
    store.commit(transaction, &response).await.map_err(try_again)?;
    Ok(response)
}

/// Leaves the key to the retry, which is a replay if the transaction did commit after all.
fn try_again(error: impl Error) -> (StatusCode, &'static str) {
    eprintln!("a payment failed: {error}");
    Work::current().nothing_happened();
    (StatusCode::SERVICE_UNAVAILABLE, "try again with the same key")
}
