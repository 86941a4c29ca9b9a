-- A stand-in for a database that Supabase Realtime has migrated, and an app has used. The setting
-- test.ledger_rows says how far. Its functions are not upstream's, but have their signatures.

create role supabase_realtime_admin nologin noinherit;
create schema realtime;
grant usage on schema realtime to anon, authenticated;
grant all on schema realtime to supabase_realtime_admin;

create table realtime.schema_migrations (version bigint primary key, inserted_at timestamp(0));
insert into realtime.schema_migrations
select 20211116024917 + n, '2025-01-01' from generate_series(1, current_setting('test.ledger_rows')::int) n;

set local role supabase_realtime_admin;

create table realtime.messages (
  topic text not null,
  extension text not null,
  payload jsonb,
  event text,
  private boolean default false,
  updated_at timestamp not null default now(),
  inserted_at timestamp not null default now(),
  id uuid not null default gen_random_uuid(),
  primary key (id, inserted_at)
) partition by range (inserted_at);
create index messages_inserted_at_topic_index on realtime.messages (inserted_at desc, topic)
  where extension = 'broadcast' and private is true;
alter table realtime.messages enable row level security;
grant select, insert, update on realtime.messages to anon, authenticated;

create type realtime.equality_op as enum ('eq', 'neq', 'lt', 'lte', 'gt', 'gte', 'in');
create type realtime.user_defined_filter as (column_name text, op realtime.equality_op, value text);
create table realtime.subscription (
  id bigint generated always as identity constraint pk_subscription primary key,
  subscription_id uuid not null,
  entity regclass not null,
  filters realtime.user_defined_filter[] not null default '{}',
  claims jsonb not null
);

create function realtime.topic() returns text language sql stable
  return nullif(current_setting('realtime.topic', true), '');
create function realtime.send(payload jsonb, event text, topic text, private boolean default true)
returns void language sql as $$
  insert into realtime.messages (payload, event, topic, private, extension) values ($1, $2, $3, $4, 'broadcast')
$$;
create function realtime.quote_wal2json(entity regclass) returns text language sql return 'an internal';

do $$ begin
  if current_setting('test.ledger_rows')::int < 81 then
    return;
  end if;
  alter table realtime.messages add column binary_payload bytea;
  alter table realtime.messages
    add constraint messages_payload_exclusive check (payload is null or binary_payload is null) not valid;
  alter table realtime.subscription add column action_filter text default '*', add column selected_columns text[];
  alter type realtime.user_defined_filter add attribute negate boolean;
  create function realtime.send_binary(payload bytea, event text, topic text, private boolean default true)
  returns void language sql as $body$
    insert into realtime.messages (binary_payload, event, topic, private, extension) values ($1, $2, $3, $4, 'broadcast')
  $body$;
end $$;

reset role;

create publication supabase_realtime_messages_publication for table realtime.messages;
create policy one_room on realtime.messages to anon
  using (realtime.topic() = 'room') with check (realtime.topic() = 'room');
