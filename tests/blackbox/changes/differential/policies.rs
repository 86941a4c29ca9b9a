//! Policies and grants, drawn so that each shortcut and each fallback of the check is taken.

use belfry_test_support::changes::Dice;

use super::columns::{REV, SHARD, identifier, identifiers};
use super::identity::ROLES;
use super::table::Table;

/// The way through the check that a term is written to take.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Path {
    RowAlone,
    ClaimsAlone,
    OwnerIndex,
    /// It looks fit for a shortcut, which would give the wrong answer.
    NoShortcut,
    LargeValue,
    WholeRow,
    /// It reads the members in a way that can be asked the other way round.
    Lookup,
    OtherTable,
    OwnTable,
    /// It can only be judged by selecting the live row.
    Probe,
    Citext,
    /// Always a table's only term, since SQL does not say which of several is evaluated.
    Raises,
}

/// `@` stands for the table's row, `#` for its name, `SELF` for its path, `SHARD` for the rest of its
/// key, and `claim(x)` for that claim's text.
pub(super) const TERMS: &[(Path, &[&str])] = &[
    (
        Path::RowAlone,
        &[
            "true",
            "false",
            "@.open",
            "@.room < 2",
            "@.room = 2",
            "@.mood >= 'ok'",
            "@.team like 'r%'",
            "@.amount > 1",
            "@.ratio = 0.1::real",
            "@.pad = 'red'",
            "@.label = 'Red'",
            "@.owner is null",
            "'red' = any (@.tags)",
            "@.data ->> 'team' = 'red'",
            "@.\"Odd Name\" <> 'red'",
            "@.twice > 2",
            "@.extra = 1",
            "@.extra = 1 and @.open",
        ],
    ),
    (
        Path::ClaimsAlone,
        &[
            "auth.uid() is not null",
            "claim(team) = 'red'",
            "claim(admin)::boolean",
            "(select claim(room)::int > 1)",
            "coalesce(claim(mood), 'sad') <> 'sad'",
        ],
    ),
    (
        Path::OwnerIndex,
        &[
            "@.owner = auth.uid()",
            "auth.uid() = @.owner",
            "@.owner = (select auth.uid())",
            "@.owner = auth.uid() and @.room > 0",
            "@.team = claim(team)",
            "@.team = current_setting('request.jwt.claims')::jsonb ->> 'team'",
            "@.team = my_team()",
            "@.\"Odd Name\" = claim(team)",
            "@.room = claim(room)::int",
            "@.room = claim(room)::bigint",
            "@.level = claim(room)::int",
            "@.twice = claim(room)::int",
            "@.mood = claim(mood)::mood",
            "@.open = claim(admin)::boolean",
        ],
    ),
    (
        Path::NoShortcut,
        &[
            "@.owner <> auth.uid()",
            "not (@.owner = auth.uid())",
            "@.owner = auth.uid() or @.open",
            "@.owner is not distinct from auth.uid()",
            "@.owner::text = claim(sub)",
            "@.owner = frozen_uid()",
            "@.owner = thawed_uid()",
            "@.team = cached_team()",
            "@.label = claim(team)",
            "@.team = claim(team) collate caseless",
            "@.label::text = claim(team)",
            "@.room::text = claim(room)",
            "@.open::text = claim(admin)",
            "@.team in (claim(team), 'blue')",
            "(select @.owner) = auth.uid()",
            "@.pad = claim(team)::char(4)",
            "@.amount = claim(amount)::numeric",
            "@.room = claim(amount)::numeric",
            "@.room = claim(room)::int + @.level - 1",
            "@.team = outer_team()",
            "@.due < now()",
            "current_user = 'authenticated'",
            "claim(team) = any (@.tags)",
            "closed.is_low(@.room)",
        ],
    ),
    (
        Path::LargeValue,
        &[
            "@.body like 'a%'",
            "@.body is null",
            "@.size > 100",
            "@.owner = auth.uid() and @.body not like 'b%'",
        ],
    ),
    (
        Path::WholeRow,
        &["to_jsonb(@) ->> 'team' = claim(team)", "coalesce(to_jsonb(@) ->> 'body', 'a') < 'b'"],
    ),
    (
        Path::Lookup,
        &[
            "@.room in (select room from members where member = auth.uid())",
            "exists (select from members m where m.room = @.room and m.member = auth.uid())",
            "exists (select from members where member = auth.uid() and members.room = 1)",
            "@.room = (select min(room) from members where member = auth.uid())",
            "exists (select from wings w join members m on m.room = w.hall where w.room = @.room and member = auth.uid())",
            "@.room = first_room()",
            "@.room in (select room from own_memberships where member = auth.uid())",
            "@.level in (select my_rooms())",
            "is_member(@.room)",
            "is_member(2)",
            "is_in_wing(@.room) or is_member(@.level)",
            "is_member(@.room) or @.owner = auth.uid() or @.open or claim(team) = 'red'",
        ],
    ),
    (
        Path::OtherTable,
        &[
            "@.room in (select room from own_memberships)",
            "not is_member(@.room)",
            "finds_member(@.room)",
            "finds_member(@.room) or is_member(@.level)",
        ],
    ),
    (Path::OwnTable, &["\"owns #\"(@.id, SHARD)"]),
    (
        Path::Probe,
        &[
            "@.tableoid <> 0 and @.owner = auth.uid()",
            "closed.is_low(@.room) and @.room in (select room from own_memberships)",
        ],
    ),
    (
        Path::Citext,
        &["@.email = claim(email)::citext", "@.email is not distinct from claim(email)::citext"],
    ),
    (
        Path::Raises,
        &[
            "@.room = claim(badge)::int",
            "claim(badge)::int > 0",
            "6 / @.room > 2",
            "not_for_anon(@.room)",
            "exists (select from SELF other where other.open)",
        ],
    ),
];

/// A table's policies and grants.
#[derive(Debug, Default)]
pub(super) struct Rules {
    pub(super) has_row_security: bool,
    /// Of all policies, whichever roles and commands they are for.
    pub(super) terms: Vec<(Path, &'static str)>,
    policies: usize,
    /// What puts them in force.
    pub(super) sql: String,
}

impl Rules {
    pub(super) fn draw(dice: &mut Dice, table: &Table) -> Self {
        let path = table.path();
        let mut rules = Self { has_row_security: dice.percent(90), ..Self::default() };
        let switch = if rules.has_row_security { "enable" } else { "disable" };
        let force = if dice.percent(40) { "force" } else { "no force" };
        let mut sql = vec![format!(
            "alter table {path} {switch} row level security, {force} row level security"
        )];

        let first = draw_term(dice, table);
        rules.terms.push(first);
        let mut policies = vec![format!("using ({})", spell(first.1, table))];
        if first.0 != Path::Raises && dice.percent(50) {
            policies.truncate(dice.number(0..=3));
            policies.extend((0..dice.number(1..=3)).map(|_| rules.draw_policy(dice, table)));
        }
        rules.policies = policies.len();
        for (number, policy) in policies.iter().enumerate() {
            sql.push(format!("create policy p{number} on {path} {policy}"));
        }
        sql.extend(draw_grants(dice, table));
        rules.sql = sql.join(";\n");
        rules
    }

    pub(super) fn removal(&self, table: &Table) -> String {
        (0..self.policies)
            .map(|number| format!("drop policy p{number} on {};", table.path()))
            .collect()
    }

    pub(super) fn take(&self, path: Path) -> bool {
        self.terms.iter().any(|term| term.0 == path)
    }

    pub(super) fn read_members(&self) -> bool {
        self.take(Path::Lookup) || self.take(Path::OtherTable)
    }

    pub(super) fn need(&self, column: &str) -> bool {
        self.take(Path::WholeRow) || self.terms.iter().any(|term| names(term.1, column))
    }

    fn draw_policy(&mut self, dice: &mut Dice, table: &Table) -> String {
        let kind = if dice.percent(30) { "restrictive" } else { "permissive" };
        let roles =
            dice.pick(&["public", "public", "authenticated", "anon, intern", "staff", "keeper"]);
        let mut terms = Vec::new();
        for _ in 0..dice.number(1..=2) {
            let term = draw_term(dice, table);
            let term = if term.0 == Path::Raises { (Path::RowAlone, "true") } else { term };
            terms.push(format!("({})", spell(term.1, table)));
            self.terms.push(term);
        }
        let condition = terms.join(dice.pick(&[" and ", " or "]));
        match dice.number(1..=10) {
            1 => format!("as {kind} for update to {roles} using ({condition})"),
            2 => format!("as {kind} for all to {roles} with check ({condition})"),
            3..=5 => format!("as {kind} for all to {roles} using ({condition}) with check (true)"),
            _ => format!("as {kind} for select to {roles} using ({condition})"),
        }
    }
}

fn draw_term(dice: &mut Dice, table: &Table) -> (Path, &'static str) {
    loop {
        // Half the time by path, so that those with few terms get their turn.
        let by_size: Vec<_> =
            TERMS.iter().flat_map(|group| group.1.iter().map(|_| *group)).collect();
        let (path, terms) = if dice.percent(50) { dice.pick(TERMS) } else { dice.pick(&by_size) };
        let term = dice.pick(terms);
        let lacks = |column| names(term, column) && table.names().all(|name| name != column);
        if !["twice", "size", "extra"].into_iter().any(lacks) {
            return (path, term);
        }
    }
}

fn names(term: &str, column: &str) -> bool {
    term.contains(&format!("@.{column}")) || term.contains(&format!("@.{}", identifier(column)))
}

fn spell(term: &str, table: &Table) -> String {
    let shard = if table.column(SHARD.name).is_some() { "@.shard" } else { "0" };
    let mut sql =
        term.replace("SHARD", shard).replace('@', &identifier(table.name)).replace('#', table.name);
    for claim in ["sub", "team", "room", "mood", "admin", "amount", "email", "badge"] {
        sql = sql.replace(&format!("claim({claim})"), &format!("(auth.jwt() ->> '{claim}')"));
    }
    sql.replace("SELF", &table.path())
}

fn draw_grants(dice: &mut Dice, table: &Table) -> Vec<String> {
    let path = table.path();
    let grantees = ROLES.iter().filter(|role| !["keeper", "heir"].contains(role)).chain(&["staff"]);
    let mut sql = Vec::new();
    for role in grantees {
        sql.push(format!("revoke all on {path} from {role}"));
        let mut columns = dice.some(75, table.names());
        match dice.number(1..=20) {
            1 => continue,
            2 => columns.retain(|name| *name != "id"),
            3..=7 => columns.extend(&table.key),
            _ => {
                sql.push(format!("grant select on {path} to {role}"));
                continue;
            }
        }
        columns.push(REV.name);
        sql.push(format!("grant select ({}) on {path} to {role}", identifiers(columns)));
    }
    sql
}
