//! Just enough of a blocking HTTP/1.1 client: one connection, kept alive, with no runtime or pool
//! between a request and its timing.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::wire::excerpt;

const SILENCE_LIMIT: Duration = Duration::from_secs(20);

pub(crate) struct Connection(BufReader<TcpStream>);

pub(crate) struct Request<'a> {
    pub(crate) method: &'a str,
    pub(crate) path: &'a str,
    pub(crate) host: &'a str,
    pub(crate) token: Option<&'a str>,
    pub(crate) api_key: Option<&'a str>,
    /// JSON, or empty.
    pub(crate) body: &'a str,
}

impl<'a> Request<'a> {
    pub(crate) fn get(path: &'a str) -> Self {
        Self { method: "GET", path, host: "localhost", token: None, api_key: None, body: "" }
    }
}

impl Connection {
    pub(crate) fn open(address: SocketAddr) -> Result<Self> {
        let stream = TcpStream::connect_timeout(&address, SILENCE_LIMIT)
            .with_context(|| format!("cannot connect to {address}"))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(SILENCE_LIMIT))?;
        stream.set_write_timeout(Some(SILENCE_LIMIT))?;
        Ok(Self(BufReader::new(stream)))
    }

    /// Returns the body of the answer, which must have the `expected` status.
    pub(crate) fn call(&mut self, request: &Request, expected: u16) -> Result<Vec<u8>> {
        self.send(request)
            .and_then(|()| self.receive(expected))
            .with_context(|| format!("{} {}", request.method, request.path))
    }

    pub(crate) fn send(&mut self, request: &Request) -> Result<()> {
        let Request { method, path, host, token, api_key, body } = request;
        let bearer = token.map(|it| format!("Authorization: Bearer {it}\r\n")).unwrap_or_default();
        let api_key = api_key.map(|it| format!("apikey: {it}\r\n")).unwrap_or_default();
        let text = format!(
            "{method} {path} HTTP/1.1\r\nHost: {host}\r\n{api_key}{bearer}\
             Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        Ok(self.0.get_mut().write_all(text.as_bytes())?)
    }

    /// The second half of [`Self::call`].
    pub(crate) fn receive(&mut self, expected: u16) -> Result<Vec<u8>> {
        let (status, body) = read_answer(&mut self.0).context("no answer")?;
        ensure!(status == expected, "the answer was {status} {}", excerpt(&body));
        Ok(body)
    }
}

fn read_answer(input: &mut impl BufRead) -> Result<(u16, Vec<u8>)> {
    let status = read_line(input)?.split(' ').nth(1).context("no status")?.parse()?;
    let (mut length, mut is_chunked) = (0, false);
    while let Some((name, value)) = read_line(input)?.to_ascii_lowercase().split_once(':') {
        match name {
            "content-length" => length = value.trim().parse()?,
            "transfer-encoding" => is_chunked = true,
            _ => {}
        }
    }
    let mut body = Vec::new();
    read_bytes(input, length, &mut body)?;
    while is_chunked {
        let length = u64::from_str_radix(&read_line(input)?, 16)?;
        read_bytes(input, length, &mut body)?;
        read_line(input)?;
        is_chunked = length > 0;
    }
    Ok((status, body))
}

fn read_line(input: &mut impl BufRead) -> Result<String> {
    let mut line = String::new();
    ensure!(input.read_line(&mut line)? > 0, "the server dropped the connection");
    line.truncate(line.trim_end().len());
    Ok(line)
}

fn read_bytes(input: &mut impl BufRead, length: u64, body: &mut Vec<u8>) -> Result<()> {
    ensure!(input.take(length).read_to_end(body)? as u64 == length, "the body broke off");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunked_and_sized_answers_end_where_the_next_begins() {
        let mut input: &[u8] = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n\
            2\r\nab\r\n1\r\nc\r\n0\r\n\r\n\
            HTTP/1.1 404 Not Found\r\ncontent-length: 2\r\n\r\nno\
            HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\nshort";
        assert_eq!(read_answer(&mut input).unwrap(), (200, b"abc".to_vec()));
        assert_eq!(read_answer(&mut input).unwrap(), (404, b"no".to_vec()));
        assert!(read_answer(&mut input).is_err());
    }
}
