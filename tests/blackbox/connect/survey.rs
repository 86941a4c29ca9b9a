//! A stream that stands short of the WAL's end has stalled, unless a record is cut off there.

use belfry_postgres::Survey;
use belfry_test_support::connect::Postgres;
use belfry_test_support::eventually;

const FLUSHED: &str = "pg_current_wal_flush_lsn() - '0/0'";

/// A message's record is 58 bytes longer than its text.
const FILL_PAGE: &str = "
    select pg_logical_emit_message(false, 'p', repeat('x', (8192 - (pg_current_wal_insert_lsn() - '0/0') % 8192 - 58)::int))";

const FILL_SEGMENT: &str = "select pg_current_wal_flush_lsn() from pg_switch_wal()";

const OVERFILL_PAGE: &str = "select pg_logical_emit_message(false, 'p', repeat('x', 9000))";

/// Where the flushed WAL ends, at a page's end, and what a survey makes of that.
async fn survey_after(write: &str, ends_with_page: bool) -> (u64, Option<u64>) {
    let postgres = Postgres::start().await;
    let mut connection = postgres.connect().await.unwrap();
    // Postgres writes WAL of its own at any time.
    eventually("the WAL to be flushed up to a page's end", async || {
        let end: u64 = postgres.text(&format!("({write}) - '0/0'")).await.parse().unwrap();
        let page = end - end % 8192;
        if (end == page) != ends_with_page {
            return Err(end);
        }
        postgres.until(&format!("{FLUSHED} >= {page}")).await;
        let survey = Survey::read(&mut connection, "none").await.unwrap();
        let is_still =
            format!("{FLUSHED} = {page} and pg_current_wal_insert_lsn() - '0/0' <= {end} + 40");
        if postgres.text(&is_still).await == "true" { Ok((page, survey.wal_end)) } else { Err(end) }
    })
    .await
}

#[tokio::test]
async fn wal_whose_last_record_ends_with_a_page_has_an_end() {
    for write in [FILL_PAGE, FILL_SEGMENT] {
        let (page, found) = survey_after(write, true).await;
        assert_eq!(found, Some(page), "{write}");
    }
}

#[tokio::test]
async fn wal_that_is_flushed_up_to_the_middle_of_a_record_has_none() {
    assert_eq!(survey_after(OVERFILL_PAGE, false).await.1, None);
}
