//! What a worker that started now would bind a binding to.

use belfry_postgres::DatabaseError;
use belfry_rls::binding::Binding;
use sqlx::PgConnection;

use super::publication::Publication;

pub(crate) async fn covered_now(
    connection: &mut PgConnection,
    name: &str,
    binding: &Binding,
) -> Result<Vec<u32>, DatabaseError> {
    let mut publication = Publication::default();
    let mut poll = publication.poll(connection, name, "").await?;
    publication.update(&mut poll);
    Ok(publication.covered_by(binding, std::iter::empty()))
}
