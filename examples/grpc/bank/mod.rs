// The service of this example, the gRPC tests and the gRPC page of the docs:
//
//     package bank;
//     message Amount { int64 cents = 1; }
//     service Ledger {
//       rpc Balance(Amount) returns (Amount);
//       rpc Charge(Amount) returns (Amount);
//       rpc History(Amount) returns (stream Amount);
//       rpc Deposit(stream Amount) returns (Amount);
//       rpc Exchange(stream Amount) returns (stream Amount);
//     }
//
// `ledger.rs` is the unedited output of `tonic_build::manual` 0.14, with the codec
// `tonic_prost::ProstCodec` and `build_transport(false)`. It is committed so that no build needs
// `protoc`.

#[derive(Clone, Copy, PartialEq, prost::Message)]
pub struct Amount {
    #[prost(int64, tag = "1")]
    pub cents: i64,
}

include!("ledger.rs");
