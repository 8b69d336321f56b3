//! End-to-end tests of the binary. One suite runs under both deciders: `AGENT_RUN_TEST_DECIDER`
//! chooses, and `cargo xtask host` and `cargo xtask vm` run it in every setting.

mod support;

mod after;
mod approvals;
mod builtin;
mod content;
mod control;
mod differential;
mod ebpf;
mod evidence;
mod exec;
mod files;
mod git;
mod home;
mod host;
mod import;
mod inside;
mod installed;
mod learn;
mod limits;
mod log;
mod manual;
mod models;
mod modes;
mod network;
mod policy;
mod races;
mod record;
mod reload;
mod replies;
mod report;
mod requests;
mod review;
mod runtimes;
mod secrets;
mod service;
mod sockets;
mod systemd;
mod terminal;
mod tools;
mod walls;
