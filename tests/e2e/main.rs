//! End-to-end tests of the binary. One suite runs under both deciders: `AGENT_RUN_TEST_DECIDER`
//! chooses, and `cargo xtask host` and `cargo xtask vm` run it in every setting.

mod support;

mod content;
mod differential;
mod ebpf;
mod exec;
mod files;
mod git;
mod home;
mod host;
mod installed;
mod limits;
mod manual;
mod models;
mod modes;
mod network;
mod policy;
mod races;
mod record;
mod requests;
mod runtimes;
mod secrets;
mod sockets;
mod terminal;
mod tools;
mod walls;
