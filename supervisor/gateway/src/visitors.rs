//! Serving a listener inside a run, whose visitors may be many, or slow.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

/// Runs each conversation that `accept` begins: `most` at once, and each for no more than `patience`.
pub async fn serve_each<A, C>(most: usize, patience: Duration, accept: impl Fn() -> A)
where
    A: Future<Output = io::Result<C>>,
    C: Future + Send + 'static,
{
    let places = Arc::new(Semaphore::new(most));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok(conversation) = accept().await else {
            // Out of descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        tokio::spawn(async move {
            _ = tokio::time::timeout(patience, conversation).await;
            drop(place);
        });
    }
}
