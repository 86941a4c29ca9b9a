use super::error::WriteError;
use super::testing::consensus;
use crate::state::{Command, FIRST_FORMAT, FORMAT};

#[tokio::test]
async fn the_format_is_raised_by_the_first_command_that_needs_it() {
    let (consensus, _directory) = consensus().await;
    consensus.write(Command::Barrier).await.unwrap();
    assert_eq!(consensus.replica.state().format(), FIRST_FORMAT);

    consensus.write(Command::RetireTenants { ids: Vec::new() }).await.unwrap();
    assert!((FIRST_FORMAT + 1..=FORMAT).contains(&consensus.replica.state().format()));
}

#[tokio::test]
async fn neither_the_last_member_nor_an_unknown_one_is_removed() {
    let (consensus, _directory) = consensus().await;
    let membership = &consensus.membership;
    assert!(matches!(membership.remove(1).await, Err(WriteError::Refused(_))));
    assert!(matches!(membership.remove(2).await, Err(WriteError::NotFound)));
    assert!(membership.contains(1));
}
