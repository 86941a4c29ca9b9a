//! Parses the text of a policy or of a function's body, and takes apart what is in it.

use sqlparser::ast::{
    Expr, Function, FunctionArg, FunctionArgExpr, FunctionArguments, Ident, ObjectName, Query,
    SelectItem,
};
use sqlparser::dialect::PostgreSqlDialect;
use sqlparser::keywords::Keyword;
use sqlparser::parser::Parser;
use sqlparser::tokenizer::{Token, Tokenizer};

/// A longer text is not looked into.
const MAX_TOKENS: usize = 4000;

/// The one query of a body: `select …`, `return …`, or either between `begin` and `end`.
pub(super) fn parse_body(text: &str) -> Option<Box<Query>> {
    let mut tokens = Tokenizer::new(&PostgreSqlDialect {}, text).tokenize().ok()?;
    tokens.retain(|token| !matches!(token, Token::Whitespace(_)));
    // The parser would take this operator for an alias.
    let is_misread =
        |token: &Token| matches!(token, Token::Word(it) if it.value.eq_ignore_ascii_case("isnull"));
    if tokens.len() > MAX_TOKENS || tokens.iter().any(is_misread) {
        return None;
    }
    let mut tokens = without_semicolon(&tokens);
    if let Some(inner) = after(tokens, Keyword::BEGIN) {
        let (last, inner) = after(inner, Keyword::ATOMIC).unwrap_or(inner).split_last()?;
        tokens = is(last, Keyword::END).then(|| without_semicolon(inner))?;
    }
    let tokens = match after(tokens, Keyword::RETURN) {
        Some(returned) => match after(returned, Keyword::QUERY) {
            Some(query) => query.to_vec(),
            None => [&[Token::make_keyword("SELECT")], returned].concat(),
        },
        None => tokens.to_vec(),
    };
    let mut parser = Parser::new(&PostgreSqlDialect {}).with_tokens(tokens);
    let query = parser.parse_query().ok()?;
    (parser.peek_token().token == Token::EOF).then_some(query)
}

fn is(token: &Token, keyword: Keyword) -> bool {
    matches!(token, Token::Word(word) if word.keyword == keyword)
}

fn after(tokens: &[Token], keyword: Keyword) -> Option<&[Token]> {
    tokens.split_first().filter(|(first, _)| is(first, keyword)).map(|(_, rest)| rest)
}

fn without_semicolon(tokens: &[Token]) -> &[Token] {
    tokens.strip_suffix(&[Token::SemiColon]).unwrap_or(tokens)
}

/// As the catalog has it.
pub(super) fn identifier(ident: &Ident) -> String {
    const MAX_BYTES: usize = 63;
    let kept = &ident.value[..ident.value.floor_char_boundary(MAX_BYTES)];
    if ident.quote_style.is_some() { kept.to_owned() } else { kept.to_ascii_lowercase() }
}

pub(super) fn name_parts(name: &ObjectName) -> Option<Vec<String>> {
    name.0.iter().map(|part| part.as_ident().map(identifier)).collect()
}

pub(super) fn without_parentheses(mut expression: &Expr) -> &Expr {
    while let Expr::Nested(inner) = expression {
        expression = inner;
    }
    expression
}

/// `None` for a `*`.
pub(super) fn expression_of(item: &SelectItem) -> Option<&Expr> {
    match item {
        SelectItem::UnnamedExpr(expr) | SelectItem::ExprWithAlias { expr, .. } => Some(expr),
        _ => None,
    }
}

/// The expression of a select list that has just one.
pub(super) fn only_item(items: &[SelectItem]) -> Option<&Expr> {
    let [item] = items else { return None };
    expression_of(item)
}

/// Of a call that gives them by position, and has no window.
pub(super) fn arguments(call: &Function) -> Option<Vec<&Expr>> {
    let FunctionArguments::List(list) = &call.args else { return None };
    if call.over.is_some() || !call.within_group.is_empty() {
        return None;
    }
    let by_position = list.args.iter().map(|argument| match argument {
        FunctionArg::Unnamed(FunctionArgExpr::Expr(expression)) => Some(expression),
        _ => None,
    });
    by_position.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_is_read_only_if_it_is_one_query() {
        for body in [
            "select 1",
            "SELECT 1; -- one",
            "RETURN 1",
            "BEGIN ATOMIC\r\n SELECT 1;\r\nEND",
            "begin /* a /* nested */ note */ return 1; end;",
            "begin return query select 1; end",
        ] {
            assert_eq!(parse_body(body).unwrap().to_string(), "SELECT 1", "{body}");
        }
        for body in [
            "",
            "begin",
            "select 1; select 2",
            "select (select true) isnull",
            "begin return 1; exception when others then return 2; end",
            "begin if true then return 1; end if; return 2; end",
            "#variable_conflict use_variable\nbegin return 1; end",
            &format!("select 1{}", " + 1".repeat(MAX_TOKENS)),
            &format!("select {}1{}", "(".repeat(500), ")".repeat(500)),
        ] {
            assert!(parse_body(body).is_none(), "{body}");
        }
    }

    #[test]
    fn nesting_does_not_make_the_parser_run_away() {
        let openings = ["f(", "(", "(select ", "array[", "not (", "case when ", "cast(", "a.b("];
        let froms = ["(", "(select from ", "(a join ", "lateral (select * from "];
        for depth in [20, 45, 200] {
            for opening in openings {
                assert!(parse_body(&format!("select {} from", opening.repeat(depth))).is_none());
            }
            for opening in froms {
                assert!(parse_body(&format!("select 1 from {}", opening.repeat(depth))).is_none());
            }
            parse_body(&format!("select {}1{}", "f(".repeat(depth), ")".repeat(depth)));
            parse_body(&format!("select from {}a{}", "(".repeat(depth), ")".repeat(depth)));
        }
    }
}
