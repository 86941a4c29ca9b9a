"""What the tests share: the server, clients that keep a record, and waits with deadlines."""
