//! The database's format.

use std::path::Path;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, Result};

pub const VERSION: u32 = 1;

/// Times are microseconds since 1970, UTC. `command` and `policy` are JSON arrays.
const TABLES: &str = "
    CREATE TABLE IF NOT EXISTS runs (
        id TEXT PRIMARY KEY, name TEXT, started INTEGER NOT NULL, ended INTEGER, status INTEGER,
        uid INTEGER NOT NULL, command TEXT NOT NULL, workspace TEXT NOT NULL, policy TEXT NOT NULL,
        decider TEXT NOT NULL, lost INTEGER NOT NULL
    );
    CREATE TABLE IF NOT EXISTS events (
        seq INTEGER PRIMARY KEY, time INTEGER NOT NULL, run TEXT NOT NULL, pid INTEGER NOT NULL,
        program TEXT NOT NULL, action TEXT NOT NULL, target TEXT NOT NULL, verdict TEXT NOT NULL,
        enforced INTEGER NOT NULL, rule TEXT NOT NULL, reason TEXT NOT NULL, fix TEXT
    );
    CREATE INDEX IF NOT EXISTS events_of_run ON events (run);
";

const PATIENCE: Duration = Duration::from_secs(60);

/// Past this size, the log is folded into the database when it is closed.
const SMALL_LOG: u64 = 512 << 10;

/// Returns the connection, and the format that the database has.
pub fn open(path: &Path) -> Result<(Connection, u32)> {
    let connection = Connection::open(path)?;
    connection.busy_timeout(PATIENCE)?;
    // A commit survives the death of any process. Only a power cut can lose the last few.
    connection.pragma_update(None, "synchronous", "NORMAL")?;
    // Folding the log in costs two syncs, and reading it at the next start costs its length.
    let log = path.with_extension("db-wal").metadata().map_or(0, |it| it.len());
    connection.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, log < SMALL_LOG)?;

    let version = connection.pragma_query_value(None, "user_version", |row| row.get(0))?;
    if version != 0 {
        return Ok((connection, version));
    }
    use_write_ahead_log(&connection)?;
    connection.execute_batch(&format!(
        "BEGIN IMMEDIATE; {TABLES} PRAGMA user_version = {VERSION}; COMMIT;"
    ))?;
    Ok((connection, VERSION))
}

/// This one statement does not wait for a lock, and several first runs may start together.
fn use_write_ahead_log(connection: &Connection) -> Result<()> {
    let started = std::time::Instant::now();
    loop {
        match connection.pragma_update(None, "journal_mode", "WAL") {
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
