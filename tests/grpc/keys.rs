use tonic::{Code, Request};
use tower_steady::store::*;
use tower_steady::{Caller, KeyPolicy, ServerStack};

use crate::support::*;

fn with_policy(rig: &Rig, policy: KeyPolicy) -> Site {
    rig.serve(rig.stack().idempotency(|keys| keys.route(LEDGER, policy)))
}

#[tokio::test]
async fn a_unary_call_is_replayed_with_its_metadata() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    for status in ["created", "replayed", "replayed"] {
        let response = site.plain().charge(keyed("effect")).await.unwrap();
        assert_eq!(text(response.metadata(), "idempotency-status"), status);
        assert_eq!(text(response.metadata(), "grpc-status"), "0");
        assert_receipt(response.metadata());
        assert_eq!(response.get_ref().cents, 1);
    }
    assert_eq!(cents(site.plain().charge(call("effect").key("other")).await), 2);
    assert_eq!(cents(site.plain().charge(call("effect")).await), 3);
}

#[tokio::test]
async fn trailers_are_replayed() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    for _ in 0..2 {
        let mut stream = client.history(keyed("effect send 0")).await.unwrap().into_inner();
        assert_eq!(next(&mut stream).await.unwrap(), Some(1));
        assert_receipt(&stream.trailers().await.unwrap().unwrap());
    }
    assert_eq!(rig.runs(), 1);
}

#[tokio::test]
async fn an_error_is_replayed_with_its_message_details_and_metadata() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    for marker in ["created", "replayed"] {
        let status = client.charge(keyed("effect 9")).await.unwrap_err();
        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!((status.message(), status.details()), ("né", RECEIPT));
        assert_eq!(text(status.metadata(), "idempotency-status"), marker);
        assert_receipt(status.metadata());
    }
    assert_eq!(rig.effects(), 1);
}

#[tokio::test]
async fn a_handler_that_denies_or_limits_the_call_frees_its_key() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    assert_eq!(code(client.charge(keyed("16")).await), Code::Unauthenticated);
    assert_eq!(code(client.charge(keyed("7")).await), Code::PermissionDenied);
    assert_eq!(code(client.charge(keyed("8")).await), Code::ResourceExhausted);
    assert_eq!(cents(client.charge(keyed("effect")).await), 1);
}

#[tokio::test]
async fn unavailable_in_the_trailers_alone_is_never_stored_as_a_success() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    for script in ["14", "send"] {
        assert_eq!(drain(client.history(keyed(script)).await).await, (vec![], Code::Unavailable));
    }

    let successes = KeyPolicy::optional().binds(|status| status.is_success());
    let mut client = with_policy(&rig, successes).plain();
    assert_eq!(drain(client.history(keyed("14")).await).await, (vec![], Code::Unavailable));
    assert_eq!(drain(client.history(keyed("effect send")).await).await, (vec![1], Code::Ok));
    assert_eq!(drain(client.history(keyed("effect send")).await).await, (vec![1], Code::Ok));
}

#[tokio::test]
async fn a_missing_malformed_or_reused_key_is_an_invalid_argument() {
    let rig = Rig::new();
    let mut client = with_policy(&rig, KeyPolicy::required()).plain();
    assert_eq!(refusal(client.charge(call("")).await), "InvalidArgument idempotency_key_missing");
    let malformed = client.charge(call("").key("\"open")).await;
    assert_eq!(refusal(malformed), "InvalidArgument idempotency_key_malformed");

    client.charge(keyed("")).await.unwrap();
    let other_message = client.charge(Request::new(Amount { cents: 7 }).key("k")).await;
    assert_eq!(refusal(other_message), "InvalidArgument idempotency_key_reused");
    assert_eq!(refusal(client.balance(keyed("")).await), "InvalidArgument idempotency_key_reused");
    assert_eq!(rig.runs(), 1);
}

#[tokio::test]
async fn a_duplicate_is_aborted_while_the_first_call_runs_on_without_its_caller() {
    let rig = Rig::new();
    let site = rig.serve(rig.stack());
    let mut client = site.plain();
    tokio::select! {
        _ = client.charge(keyed("hold effect")) => panic!("not held"),
        () = until(|| rig.runs() == 1) => {}
    }
    assert_eq!(refusal(client.charge(keyed("")).await), "Aborted idempotency_in_progress 1000");
    rig.release();
    until(|| rig.effects() == 1).await;
    assert_eq!(cents(client.charge(keyed("")).await), 1);
}

#[tokio::test]
async fn a_result_that_is_lost_or_not_kept_is_a_failed_precondition() {
    let rig = Rig::new();
    let mut client = rig.serve(rig.stack()).plain();
    client.charge(keyed("effect panic")).await.unwrap_err();
    let repeat = client.charge(keyed("effect")).await;
    assert_eq!(refusal(repeat), "FailedPrecondition idempotency_outcome_unknown -1");

    client.charge(call("secret").key("other")).await.unwrap();
    let repeat = client.charge(call("effect").key("other")).await;
    assert_eq!(refusal(repeat), "FailedPrecondition idempotency_response_not_stored -1");
    assert_eq!(rig.effects(), 1);
}

#[tokio::test]
async fn a_keyed_request_over_the_cap_says_not_to_retry() {
    let rig = Rig::new();
    let mut client = with_policy(&rig, KeyPolicy::optional().max_request_bytes(64)).plain();
    let reply = client.deposit(amounts(0..100).key("k")).await;
    assert_eq!(refusal(reply), "ResourceExhausted request_body_too_large -1");
    assert_eq!(rig.runs(), 0);
}

#[tokio::test]
async fn a_server_with_no_room_is_unavailable() {
    let rig = Rig::new();
    let store = MemoryStore::builder()
        .clock(rig.server_clock.clone())
        .max_caller_bytes(4096)
        .build()
        .unwrap();
    let mut client = rig.serve(rig.stack().store(store)).plain();
    let mut last = client.charge(keyed("")).await;
    for key in 0..100 {
        last = client.charge(call("").key(&key.to_string())).await;
    }
    assert_eq!(refusal(last), "Unavailable store_full 86400000");

    let stack = rig.stack().max_detached(1).timeout(|limits| limits.policy(secs(5)));
    let mut client = rig.serve(stack).plain();
    waiting(&rig.server_clock, [secs(5)], client.charge(keyed("hold"))).await.unwrap_err();
    assert_eq!(refusal(client.charge(call("").key("other")).await), "Unavailable overloaded 1000");
}

struct Down;

fn refused<T>() -> StoreFuture<T> {
    StoreFuture::ready(Err(StoreError::new("connection refused")))
}

impl Store for Down {
    fn charge(&self, _: &[Charge]) -> StoreFuture<Standings> {
        refused()
    }

    fn claim(&self, _: &Claim) -> StoreFuture<Option<Record>> {
        refused()
    }

    fn update(&self, _: &Claim, _: &Change) -> StoreFuture<bool> {
        refused()
    }

    fn inspect(&self, _: &Key) -> StoreFuture<Option<Record>> {
        refused()
    }

    fn forget(&self, _: &Key) -> StoreFuture<bool> {
        refused()
    }
}

#[tokio::test]
async fn a_store_that_is_down_is_unavailable() {
    let rig = Rig::new();
    let reply = soon(rig.serve(rig.stack().store(Down)).plain().charge(keyed(""))).await;
    assert_eq!((&*refusal(reply), rig.runs()), ("Unavailable store_unavailable 1000", 0));
}

#[tokio::test]
async fn keys_belong_to_the_caller_in_the_metadata() {
    let rig = Rig::new();
    let mut client = rig
        .serve(
            ServerStack::builder(Caller::bearer()).store(tower_steady::store::MemoryStore::new()),
        )
        .plain();
    for (token, effect) in [("Bearer a", 1), ("Bearer b", 2), ("Bearer a", 1)] {
        let request = keyed("effect").with("authorization", token);
        assert_eq!(cents(client.charge(request).await), effect);
    }
    assert_eq!(refusal(client.charge(keyed("")).await), "Unauthenticated caller_unidentified");
}
