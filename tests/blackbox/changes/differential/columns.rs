//! The columns that tables are made of. Each has few values, so that rows, claims and filters meet.

/// Decides which operators a filter may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Class {
    Ordered,
    Text,
    Flag,
    Array,
    Json,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Column {
    pub(super) name: &'static str,
    /// What follows the name in `create table`.
    pub(super) definition: &'static str,
    pub(super) class: Class,
    pub(super) values: &'static [&'static str],
    /// For filters alone: values as Postgres would not print them, and some that no row has.
    pub(super) spellings: &'static [&'static str],
}

const fn column(
    name: &'static str,
    definition: &'static str,
    class: Class,
    values: &'static [&'static str],
    spellings: &'static [&'static str],
) -> Column {
    Column { name, definition, class, values, spellings }
}

pub(super) const USERS: &[&str] = &[
    "aaaaaaaa-0000-4000-8000-000000000001",
    "bbbbbbbb-0000-4000-8000-000000000002",
    "cccccccc-0000-4000-8000-000000000003",
];

/// The kinds of `id`. A row's number picks its value.
pub(super) const IDS: &[Column] = &[
    column("id", "integer", Class::Ordered, &["0", "1", "2", "3", "4", "5", "6", "-7"], &["+1"]),
    column(
        "id",
        "bigint",
        Class::Ordered,
        &["0", "1", "2", "3", "4", "9007199254740992", "9007199254740993", "-9007199254740993"],
        &["002"],
    ),
    column("id", "text", Class::Text, &["a", "A", "a b", "b,c", "it's", "\"", "é\\", ""], &["c"]),
    column(
        "id",
        "uuid",
        Class::Ordered,
        &[
            "00000000-0000-4000-8000-00000000000a",
            "00000000-0000-4000-8000-00000000000b",
            "00000000-0000-4000-8000-00000000000c",
            "00000000-0000-4000-8000-00000000000d",
            "00000000-0000-4000-8000-00000000000e",
            "00000000-0000-4000-8000-00000000000f",
            "00000000-0000-4000-8000-000000000010",
            "00000000-0000-4000-8000-000000000011",
        ],
        &["0000000000004000800000000000000A"],
    ),
];

/// The second column of a key that has two.
pub(super) const SHARD: Column = column("shard", "smallint", Class::Ordered, &["0", "1"], &[]);

/// Every write counts it up, so no two versions look alike.
pub(super) const REV: Column = column("rev", "integer", Class::Ordered, &[], &["20", "60"]);

/// Unique, for a replica identity that is not the key.
pub(super) const CODE: Column = column("code", "text not null", Class::Text, &[], &["c3", "c5"]);

/// The one column that may be stored out of line.
pub(super) const BODY: Column = column("body", "text", Class::Text, &["a note", "b note"], &[]);

/// The one column that is added, retyped and dropped.
pub(super) const EXTRA: &str = "extra";

pub(super) const TWICE: Column = column(
    "twice",
    "integer generated always as (room * 2) stored",
    Class::Ordered,
    &[],
    &["2", "4", "06"],
);

pub(super) const SIZE: Column = column(
    "size",
    "integer generated always as (length(body)) stored",
    Class::Ordered,
    &[],
    &["6", "100"],
);

/// Every table has these, and any write may set them.
pub(super) const PLAIN: &[Column] = &[
    column("owner", "uuid", Class::Ordered, USERS, &["AAAAAAAA000040008000000000000001"]),
    column("room", "integer", Class::Ordered, &["0", "1", "2", "3"], &["01", "+2", " 3 "]),
    column("team", "text", Class::Text, &["red", "Red", "blue", "r,\"d\\", "null"], &["red "]),
    column("mood", "mood", Class::Ordered, &["sad", "ok", "happy"], &[]),
    column("open", "boolean", Class::Flag, &["true", "false"], &["yes", "F", "1"]),
    column("email", "citext", Class::Text, &["ann@x", "Ann@X", "bob@x"], &["BOB@X"]),
    column("label", "text collate caseless", Class::Ordered, &["red", "RED", "blue"], &["Blue"]),
    column("pad", "char(4)", Class::Ordered, &["red", "blue", "r"], &["red ", "blues"]),
    column("Odd Name", "varchar(4)", Class::Text, &["red", "blue", ""], &["blues"]),
    column("amount", "numeric", Class::Ordered, &["1", "1.0", "2.50", "-3"], &["1.00", "25e-1"]),
    column("price", "numeric(4, 1)", Class::Ordered, &["1", "2.5"], &["2.50", "2.54"]),
    column("ratio", "real", Class::Ordered, &["0.1", "2", "-0"], &["0", "1e-1"]),
    column("level", "positive", Class::Ordered, &["1", "2"], &["02"]),
    column(
        "due",
        "timestamptz",
        Class::Ordered,
        &["2001-02-03 04:05:06.7+00", "2999-01-01 00:00+00", "infinity"],
        &["2001-02-03T06:05:06.700+02:00"],
    ),
    column("tags", "text[]", Class::Array, &["{}", "{red}", "{red,blue}", "{\"a,b\",NULL}"], &[]),
    column(
        "data",
        "jsonb",
        Class::Json,
        &[
            r#"{"team": "red", "a": {"b": 7}}"#,
            r#"{"team": "blue", "a": {"b": "7"}, "list": [1, 2]}"#,
            r#"{"team": 7, "a": [{"b": 1}], "list": [2.0]}"#,
            r#"{"team": null, "a": {"b": true}}"#,
            r#"["red", 7]"#,
            "null",
        ],
        &[r#"{"a":{"b":7.0},"team":"red"}"#],
    ),
];

pub(super) fn identifier(name: &str) -> String {
    format!("\"{name}\"")
}

pub(super) fn identifiers<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    names.into_iter().map(identifier).collect::<Vec<_>>().join(", ")
}

pub(super) fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
