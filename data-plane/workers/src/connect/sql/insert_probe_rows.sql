insert into realtime.messages (id, topic, extension, private, inserted_at, updated_at)
select id::uuid, $1, extension, false, now() at time zone 'utc', now() at time zone 'utc'
from unnest($2::text[], $3::text[]) as probe (id, extension)
