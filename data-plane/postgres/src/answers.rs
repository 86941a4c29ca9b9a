//! Bounds the wait for an answer, which a connection that has fallen silent never gives.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use crate::DatabaseError;

/// For a statement whose answer never comes, as when the network has gone.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);

tokio::task_local! {
    static IS_SERVER_GONE: watch::Receiver<bool>;
}

/// Gives up on a connection that has fallen silent.
pub async fn answered<T, E: Into<DatabaseError>>(
    query: impl Future<Output = Result<T, E>>,
) -> Result<T, DatabaseError> {
    in_time(query).await?.map_err(Into::into)
}

/// The same, with the query's own outcome as it is.
pub async fn in_time<T>(query: impl Future<Output = T>) -> Result<T, DatabaseError> {
    tokio::select! {
        biased;
        answer = timeout(ANSWER_TIMEOUT, query) => answer.map_err(|_| DatabaseError::no_answer()),
        () = until_server_is_gone() => Err(DatabaseError::no_answer()),
    }
}

/// Once `gone` has resolved, `work` waits for no more answers. It is not dropped midway: its query
/// fails as if the time had run out.
pub async fn give_up_when<T>(gone: impl Future<Output = ()>, work: impl Future<Output = T>) -> T {
    let (sender, is_gone) = watch::channel(false);
    let watching = async {
        gone.await;
        sender.send_replace(true);
        pending().await
    };
    tokio::select! {
        outcome = IS_SERVER_GONE.scope(is_gone, work) => outcome,
        never = watching => never,
    }
}

async fn until_server_is_gone() {
    match IS_SERVER_GONE.try_with(Clone::clone) {
        Ok(mut is_gone) => _ = is_gone.wait_for(|&is_gone| is_gone).await,
        Err(_) => pending().await,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn work_goes_on_at_once_without_the_answer_of_a_server_that_is_gone() {
        let work = async { (in_time(pending::<()>()).await, "tidied up") };
        let outcome = timeout(ANSWER_TIMEOUT / 2, give_up_when(tokio::task::yield_now(), work));
        assert_eq!(outcome.await, Ok((Err(DatabaseError::no_answer()), "tidied up")));
    }
}
