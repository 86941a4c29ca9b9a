//! The roles that may select a table, and how to take that away from some of them.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::{fix, listed};

const PUBLIC: &str = "public";

#[derive(Deserialize)]
pub(super) struct Reader {
    pub(super) role: String,
    /// As SQL spells it.
    pub(super) name: String,
    policies_apply: bool,
    has_policy: bool,
    /// It is a member of `pg_read_all_data`.
    reads_all_data: bool,
    /// Those through which it may select: its own, its groups' and everyone's.
    grants: Vec<Grant>,
}

#[derive(Deserialize)]
struct Grant {
    grantee: String,
    /// `None` for the whole table.
    column: Option<String>,
    /// It is the owner's to another role, and cannot be passed on, so a plain `revoke` ends it.
    is_plain: bool,
}

impl Reader {
    pub(super) fn is_user(&self) -> bool {
        matches!(&*self.role, "anon" | "authenticated")
    }

    pub(super) fn is_shut_out(&self) -> bool {
        self.policies_apply && !self.has_policy
    }

    pub(super) fn has_policies(&self) -> bool {
        self.policies_apply && self.has_policy
    }
}

/// Takes `select` from the readers that no policy admits, and leaves the others what they have.
pub(super) fn revoke_from_shut_out(table: &str, readers: &[Reader]) -> String {
    let (shut_out, kept): (Vec<_>, Vec<_>) = readers.iter().partition(|it| it.is_shut_out());
    let names: Vec<_> = shut_out.iter().map(|reader| reader.name.as_str()).collect();
    let grants = || shut_out.iter().flat_map(|reader| &reader.grants);
    let can_revoke = |grant: &Grant| {
        grant.is_plain && (grant.grantee == PUBLIC || names.contains(&grant.grantee.as_str()))
    };
    if !grants().all(can_revoke) || shut_out.iter().any(|reader| reader.reads_all_data) {
        return format!(
            "Add a policy for {}, or end the membership, the ownership or the passed-on grant that lets it select.",
            listed(names)
        );
    }
    let revoked: BTreeSet<_> = grants().map(|grant| grant.grantee.as_str()).collect();
    let mut statements = BTreeSet::new();
    for Reader { name, grants, .. } in kept {
        for grant in grants.iter().filter(|grant| revoked.contains(grant.grantee.as_str())) {
            let column = grant.column.as_ref().map(|column| format!(" ({column})"));
            let column = column.unwrap_or_default();
            statements.insert(format!("grant select{column} on {table} to {name};\n"));
        }
    }
    let mut sql = fix::comment(&format!(
        "A function or a security_invoker view that reads the table as {} will then fail.",
        listed(&names)
    ));
    if revoked.contains(PUBLIC) {
        sql +=
            &fix::comment("Any other role that selects only through PUBLIC loses the table too.");
    }
    sql.extend(statements);
    format!("{sql}revoke select on {table} from {};", Vec::from_iter(revoked).join(", "))
}
