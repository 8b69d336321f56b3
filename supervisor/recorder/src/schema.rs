//! The database's format.

use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Result};

pub const FILE: &str = "record.db";
pub const VERSION: u32 = 2;

/// Times are microseconds since 1970, UTC. `command`, `policy`, `enforcers`, `pruned`, `detail`,
/// `layers` and `runs` are JSON. The triggers only prevent accidents: evidence is the chain's job.
pub const TABLES: &str = "
    CREATE TABLE runs (
        id TEXT NOT NULL UNIQUE, name TEXT, started INTEGER NOT NULL, ended INTEGER, status INTEGER,
        uid INTEGER NOT NULL, command TEXT NOT NULL, workspace TEXT NOT NULL, policy TEXT NOT NULL,
        decider TEXT NOT NULL, lost INTEGER NOT NULL, number INTEGER PRIMARY KEY,
        policy_digest BLOB, mode TEXT, level TEXT, enforcers TEXT NOT NULL, signature BLOB NOT NULL,
        outcome TEXT, events INTEGER, seal BLOB, pruned TEXT
    );
    CREATE TABLE events (
        seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, run TEXT NOT NULL, pid INTEGER NOT NULL,
        program TEXT NOT NULL, action TEXT NOT NULL, target TEXT NOT NULL, verdict TEXT NOT NULL,
        enforced INTEGER NOT NULL, rule TEXT NOT NULL, reason TEXT NOT NULL, fix TEXT,
        count INTEGER NOT NULL, detail TEXT, position INTEGER NOT NULL, hash BLOB NOT NULL,
        signature BLOB
    );
    CREATE INDEX events_of_run ON events (run);
    CREATE TABLE policies (digest BLOB PRIMARY KEY, layers TEXT NOT NULL);
    CREATE TABLE blocks (
        number INTEGER PRIMARY KEY, earliest INTEGER NOT NULL, latest INTEGER NOT NULL,
        terms BLOB NOT NULL
    );
    CREATE TABLE prunings (
        time INTEGER NOT NULL, seq INTEGER NOT NULL, runs TEXT NOT NULL, signature BLOB NOT NULL
    );
    CREATE TRIGGER events_stay BEFORE UPDATE ON events
        BEGIN SELECT raise(ABORT, 'the record is append-only'); END;
    CREATE TRIGGER events_remain BEFORE DELETE ON events
        WHEN old.seq > (SELECT ifnull(max(seq), 0) FROM prunings)
        BEGIN SELECT raise(ABORT, 'the record is append-only; see agent-run log prune'); END;
";

/// Places in a row of `events`.
pub mod column {
    pub const TIME: usize = 1;
    pub const RUN: usize = 2;
    pub const PROGRAM: usize = 4;
    pub const ACTION: usize = 5;
    pub const TARGET: usize = 6;
    pub const VERDICT: usize = 7;
    pub const DETAIL: usize = 13;
}

const PATIENCE: Duration = Duration::from_secs(60);

/// Past this size, the log is folded into the database when it is closed.
const SMALL_LOG: u64 = 512 << 10;

/// And past this, while it is written.
const LARGE_LOG_PAGES: u32 = 4000;

/// Returns the connection, and the format that the database has: 0 if it is new.
pub fn open(path: &Path) -> Result<(Connection, u32)> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(PATIENCE)?;
    // A commit survives the death of any process. Only a power cut can lose the last few.
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    connection.pragma_update(None, "wal_autocheckpoint", LARGE_LOG_PAGES)?;
    // Folding the log in costs two syncs, and reading it at the next start costs its length.
    let log = path.with_extension("db-wal").metadata().map_or(0, |it| it.len());
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, log < SMALL_LOG)?;

    let version = version(&connection)?;
    if version == 0 {
        lay_out(&connection)?;
    }
    Ok((connection, version))
}

pub fn version(connection: &Connection) -> Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// These statements do not wait for a lock, and several first runs may start together.
fn lay_out(connection: &Connection) -> Result<()> {
    let started = std::time::Instant::now();
    loop {
        match connection
            .execute_batch("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL")
        {
            Err(error)
                if error.sqlite_error_code() == Some(ErrorCode::DatabaseBusy)
                    && started.elapsed() < PATIENCE =>
            {
                std::thread::sleep(Duration::from_millis(2));
            }
            other => return other,
        }
    }
}
