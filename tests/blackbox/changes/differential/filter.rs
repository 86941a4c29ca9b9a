//! Drawn filters, each written twice: as a client sends it, and as the SQL that it stands for.

use belfry_test_support::changes::Dice;

use super::columns::{Class, Column, identifier, literal};

const COMPARISONS: &[(&str, &str)] = &[
    ("neq", "<>"),
    ("lt", "<"),
    ("lte", "<="),
    ("gt", ">"),
    ("gte", ">="),
    ("isdistinct", "is distinct from"),
];

const PATTERNS: &[(&str, &str, &[&str])] = &[
    ("like", "like", &["r%", "a%", "_ed", "%\\\\", "%"]),
    ("ilike", "ilike", &["R%", "A%", "%@x"]),
    ("match", "~", &["^r", "e(d|,)", "^(a|b){1,2}"]),
    ("imatch", "~*", &["^R", "NOTE$"]),
];

/// Arrays have all three, and JSON the first two.
const CONTAINMENTS: &[(&str, &str)] = &[("cs", "@>"), ("cd", "<@"), ("ov", "&&")];

const ARRAY_PARTS: &[&str] = &["{}", "{red}", "{blue,red}", "{green,blue}", "{\"a,b\"}"];

const JSON_PARTS: &[&str] = &[
    r#"{"team":"red"}"#,
    r#"{"a":{"b":7},"team":"red"}"#,
    r#"{"list":[2]}"#,
    r#"{"b":7}"#,
    "[1,2]",
];

const TEXTS_IN_JSON: &[&str] = &["red", "blue", "7", "07", "true", "null", "2.0", "2"];

const VALUES_IN_JSON: &[&str] = &["7", "7.0", "\"7\"", "\"red\"", "null", r#"{"b":7}"#, "[1,2]"];

/// As a filter and as SQL write them.
const JSON_PATHS: &[(&str, &str)] = &[
    ("->>team", "->> 'team'"),
    ("->team", "-> 'team'"),
    ("->a", "-> 'a'"),
    ("->a->>b", "-> 'a' ->> 'b'"),
    ("->a->b", "-> 'a' -> 'b'"),
    ("->a->0->>b", "-> 'a' -> 0 ->> 'b'"),
    ("->list", "-> 'list'"),
    ("->list->>-1", "-> 'list' ->> -1"),
    ("->>0", "->> 0"),
];

#[derive(Clone, Debug)]
pub(super) struct Condition {
    pub(super) column: &'static str,
    path: &'static str,
    /// From the `not.` or the operator on.
    test: String,
    pub(super) sql: String,
}

#[derive(Clone, Debug)]
enum Node {
    Leaf(Condition),
    Group { is_negated: bool, is_or: bool, nodes: Vec<Node> },
}

/// All of its nodes must hold.
#[derive(Clone, Debug, Default)]
pub(super) struct Filter(Vec<Node>);

/// The value of a condition, which is none for SQL's null.
type Truth<'a> = &'a dyn Fn(&Condition) -> Option<bool>;

impl Filter {
    pub(super) fn draw(dice: &mut Dice, columns: &[Column]) -> Self {
        let count = dice.pick(&[1, 1, 1, 2]);
        Self((0..count).map(|_| Node::draw(dice, columns, 0)).collect())
    }

    pub(super) fn text(&self) -> String {
        self.0.iter().map(|node| node.text(true)).collect::<Vec<_>>().join(",")
    }

    pub(super) fn sql(&self) -> String {
        self.0.iter().fold("true".into(), |sql, node| format!("{sql} and {}", node.sql()))
    }

    pub(super) fn conditions(&self) -> Vec<&Condition> {
        self.0.iter().flat_map(Node::conditions).collect()
    }

    pub(super) fn passes(&self, truth: Truth) -> bool {
        self.0.iter().all(|node| node.truth(truth) == Some(true))
    }
}

impl Node {
    fn draw(dice: &mut Dice, columns: &[Column], depth: usize) -> Self {
        if depth == 3 || dice.percent(75) {
            return Self::Leaf(Condition::draw(dice, columns, false));
        }
        if dice.percent(35) {
            // Alternatives of equalities have an index.
            let nodes = (0..3).map(|_| Self::Leaf(Condition::draw(dice, columns, true))).collect();
            return Self::Group { is_negated: false, is_or: true, nodes };
        }
        let nodes = (0..dice.number(1..=3)).map(|_| Self::draw(dice, columns, depth + 1)).collect();
        Self::Group {
            is_negated: dice.percent(20),
            is_or: dice.percent(70 / (depth as u32 + 1)),
            nodes,
        }
    }

    fn text(&self, is_outermost: bool) -> String {
        match self {
            Self::Leaf(Condition { column, path, test, .. }) => {
                format!("{column}{path}{}{test}", if is_outermost { "=" } else { "." })
            }
            Self::Group { is_negated, is_or, nodes } => {
                let (not, word) =
                    (if *is_negated { "not." } else { "" }, if *is_or { "or" } else { "and" });
                let inside =
                    nodes.iter().map(|node| node.text(false)).collect::<Vec<_>>().join(",");
                format!("{not}{word}{}({inside})", if is_outermost { "=" } else { "" })
            }
        }
    }

    fn sql(&self) -> String {
        match self {
            Self::Leaf(condition) => format!("({})", condition.sql),
            Self::Group { is_negated, is_or, nodes } => {
                let parts: Vec<_> = nodes.iter().map(Self::sql).collect();
                let not = if *is_negated { "not " } else { "" };
                format!("({not}({}))", parts.join(if *is_or { " or " } else { " and " }))
            }
        }
    }

    fn conditions(&self) -> Vec<&Condition> {
        match self {
            Self::Leaf(condition) => vec![condition],
            Self::Group { nodes, .. } => nodes.iter().flat_map(Self::conditions).collect(),
        }
    }

    fn truth(&self, of: Truth) -> Option<bool> {
        match self {
            Self::Leaf(condition) => of(condition),
            Self::Group { is_negated, is_or, nodes } => {
                let truths: Vec<_> = nodes.iter().map(|node| node.truth(of)).collect();
                let is_settled = truths.contains(&Some(*is_or));
                let is_known = is_settled || !truths.contains(&None);
                is_known.then_some((is_settled == *is_or) != *is_negated)
            }
        }
    }
}

impl Condition {
    fn draw(dice: &mut Dice, columns: &[Column], is_equality: bool) -> Self {
        // Apps mostly filter on these, and a delete is matched by its key.
        let mut usual = columns.to_vec();
        usual.retain(|it| ["id", "owner", "room", "body", "data", "tags"].contains(&it.name));
        let is_usual = !usual.is_empty() && dice.percent(55);
        let mut subject = dice.pick(if is_usual { &usual } else { columns });
        let has_path = subject.class == Class::Json && dice.percent(75);
        let (path, steps) = if has_path { dice.pick(JSON_PATHS) } else { ("", "") };
        if path.contains("->>") {
            subject =
                Column { class: Class::Text, values: TEXTS_IN_JSON, spellings: &[], ..subject };
        } else if has_path {
            subject = Column { values: VALUES_IN_JSON, spellings: &[], ..subject };
        }

        let (test, sql) = draw_test(dice, &subject, is_equality);
        let sql = format!("({} {steps}) {sql}", identifier(subject.name));
        let (test, sql) = match !is_equality && dice.percent(25) {
            true => (format!("not.{test}"), format!("not ({sql})")),
            false => (test, sql),
        };
        Self { column: subject.name, path, test, sql }
    }
}

/// What follows the column, in a filter and in SQL.
fn draw_test(dice: &mut Dice, column: &Column, is_equality: bool) -> (String, String) {
    let operands = [column.values, column.spellings].concat();
    let is_scalar = !matches!(column.class, Class::Array | Class::Json);
    let (operator, sql, operand) = match if is_equality { 10 } else { dice.number(1..=10) } {
        1 => {
            let words = ["null", "true", "false", "unknown"];
            let word = if column.class == Class::Flag { dice.pick(&words) } else { "null" };
            return (format!("is.{word}"), format!("is {word}"));
        }
        2 | 3 if is_scalar => {
            let items = dice.some(50, operands);
            let mut items: Vec<_> = items.into_iter().map(|item| quote(dice, item)).collect();
            items.extend(dice.some(15, ["null".to_owned()]));
            let list = items.join(",");
            let array = literal(&format!("{{{list}}}"));
            return (format!("in.({list})"), format!("= any ({array})"));
        }
        2..=6 if !is_scalar => {
            let ((operator, sql), part) = match column.class {
                Class::Array => (dice.pick(CONTAINMENTS), dice.pick(ARRAY_PARTS)),
                _ => (dice.pick(&CONTAINMENTS[..2]), dice.pick(JSON_PARTS)),
            };
            let written = if dice.percent(80) { part.into() } else { quote(dice, part) };
            return (format!("{operator}.{written}"), format!("{sql} {}", literal(part)));
        }
        4 | 5 if column.class == Class::Text => {
            let (operator, sql, patterns) = dice.pick(PATTERNS);
            (operator, sql, dice.pick(patterns))
        }
        4..=7 => {
            let (operator, sql) = dice.pick(COMPARISONS);
            (operator, sql, dice.pick(&operands))
        }
        _ => ("eq", "=", dice.pick(&operands)),
    };
    (format!("{operator}.{}", quote(dice, operand)), format!("{sql} {}", literal(operand)))
}

/// Where it must be, and now and then where it need not.
fn quote(dice: &mut Dice, value: &str) -> String {
    let is_plain = !value.contains([',', '(', ')', '{', '}', '"', '\\', ' ']);
    if is_plain && !["", "null"].contains(&value) && dice.percent(80) {
        return value.into();
    }
    format!("\"{}\"", value.replace('\\', "\\\\").replace('"', "\\\""))
}
