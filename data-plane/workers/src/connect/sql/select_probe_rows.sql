select extension from realtime.messages
where id = any($1::text[]::uuid[]) and inserted_at = now() at time zone 'utc'
