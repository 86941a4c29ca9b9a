-- The realtime schema: made whole in a fresh database, and completed in one that Supabase Realtime
-- has migrated. That one must be able to go back, so nothing in it is dropped, replaced or re-owned,
-- and only what Supabase Realtime's own later steps tolerate is added.

do $migration$
declare
  is_adopted boolean := false;
  grantee name;
begin
  if to_regclass('realtime.schema_migrations') is not null then
    select exists (select from realtime.schema_migrations) into is_adopted;
  end if;

  if to_regclass('realtime.messages') is null and not is_adopted then
    create table realtime.messages (
      topic text not null,
      extension text not null,
      payload jsonb,
      event text,
      private boolean default false,
      -- Clock time in UTC, so that replay keeps the order within a transaction, from any time zone.
      updated_at timestamp not null default (clock_timestamp() at time zone 'utc'),
      inserted_at timestamp not null default (clock_timestamp() at time zone 'utc'),
      id uuid not null default gen_random_uuid(),
      binary_payload bytea,
      skip_broadcast boolean not null default false,
      expires_at timestamp,
      constraint messages_pkey primary key (id, inserted_at),
      constraint messages_payload_exclusive check (payload is null or binary_payload is null)
    ) partition by range (inserted_at);
    create index messages_inserted_at_topic_index on realtime.messages (inserted_at desc, topic)
      where extension = 'broadcast' and private is true;
    alter table realtime.messages enable row level security;

    for grantee in select rolname from pg_roles where rolname in ('anon', 'authenticated', 'service_role') loop
      execute format('grant usage on schema realtime to %I', grantee);
      execute format('grant select, insert, update on realtime.messages to %I', grantee);
    end loop;
  end if;

  if not exists (select from pg_class where oid = to_regclass('realtime.messages') and relkind = 'p') then
    raise exception 'realtime.messages is missing or not partitioned'
      using hint = 'Let a current Supabase Realtime migrate this database once, or drop the schema realtime.';
  end if;

  if not exists (select from pg_attribute where attrelid = 'realtime.messages'::regclass and attname = 'binary_payload') then
    alter table realtime.messages add column binary_payload bytea;
  end if;
  if not exists (select from pg_attribute where attrelid = 'realtime.messages'::regclass and attname = 'skip_broadcast') then
    alter table realtime.messages add column skip_broadcast boolean not null default false;
  end if;

  if to_regprocedure('realtime.send_binary(bytea, text, text, boolean)') is null then
    create function realtime.send_binary(payload bytea, event text, topic text, private boolean default true)
    returns void language plpgsql as $$
    begin
      perform set_config('realtime.topic', send_binary.topic, true);
      insert into realtime.messages (id, topic, extension, event, private, binary_payload)
      values (gen_random_uuid(), send_binary.topic, 'broadcast', send_binary.event, send_binary.private, send_binary.payload);
    exception when others then
      raise warning 'WarnSendingBroadcastMessage: %', sqlerrm;
    end $$;
    if is_adopted then
      execute format(
        'alter function realtime.send_binary(bytea, text, text, boolean) owner to %s',
        (select relowner::regrole from pg_class where oid = 'realtime.messages'::regclass)
      );
    end if;
  end if;

  if is_adopted then
    return;
  end if;

  create or replace function realtime.topic() returns text language sql stable as $$
    select nullif(current_setting('realtime.topic', true), '')
  $$;

  -- Never raises: a broadcast that fails must not undo the write that caused it.
  create or replace function realtime.send(payload jsonb, event text, topic text, private boolean default true)
  returns void language plpgsql as $$
  declare
    message_id uuid := gen_random_uuid();
    body jsonb := send.payload;
  begin
    if not body ? 'id' then
      body := jsonb_set(body, '{id}', to_jsonb(message_id));
    end if;
    perform set_config('realtime.topic', send.topic, true);
    insert into realtime.messages (id, topic, extension, event, private, payload)
    values (message_id, send.topic, 'broadcast', send.event, send.private, body);
  exception when others then
    raise warning 'WarnSendingBroadcastMessage: %', sqlerrm;
  end $$;

  create or replace function realtime.broadcast_changes(
    topic_name text, event_name text, operation text, table_name text, table_schema text,
    new record, old record, level text default 'ROW'
  ) returns void language plpgsql as $$
  declare
    fault text := case
      when level = 'STATEMENT' then 'function can only be triggered for each row, not for each statement'
      when operation in ('INSERT', 'UPDATE', 'DELETE') then null
      else concat('Unexpected operation type: ', operation)
    end;
  begin
    if fault is not null then
      raise exception 'Failed to process the row: %', fault;
    end if;
    perform realtime.send(
      jsonb_build_object('operation', operation, 'schema', table_schema, 'table', table_name, 'record', new, 'old_record', old),
      event_name, topic_name, true
    );
  end $$;

  if to_regclass('realtime.subscription') is null then
    create type realtime.equality_op as enum (
      'eq', 'neq', 'lt', 'lte', 'gt', 'gte', 'in', 'like', 'ilike', 'is', 'match', 'imatch', 'isdistinct'
    );
    create type realtime.user_defined_filter as (column_name text, op realtime.equality_op, value text, negate boolean);
    -- A generated column takes only immutable functions.
    create or replace function realtime.to_regrole(role_name text) returns regrole language sql immutable as $$
      select role_name::regrole
    $$;
    -- The API roles get no grant on it, since it holds every subscriber's claims.
    create table realtime.subscription (
      id bigint generated always as identity constraint pk_subscription primary key,
      subscription_id uuid not null,
      entity regclass not null,
      filters realtime.user_defined_filter[] not null default '{}',
      claims jsonb not null,
      claims_role regrole not null generated always as (realtime.to_regrole(claims ->> 'role')) stored,
      created_at timestamp not null default (now() at time zone 'utc'),
      action_filter text default '*' check (action_filter in ('*', 'INSERT', 'UPDATE', 'DELETE')),
      selected_columns text[]
    );
    create index ix_realtime_subscription_entity on realtime.subscription (entity);
    create unique index subscription_binding_key on realtime.subscription
      (subscription_id, entity, filters, action_filter, coalesce(selected_columns, '{}'));
  end if;

  for grantee in select rolname from pg_roles where rolname in ('postgres', 'dashboard_user') and rolname <> current_user loop
    execute format('grant usage on schema realtime to %I', grantee);
    execute format('grant all on realtime.messages, realtime.subscription to %I', grantee);
    if grantee = 'postgres' then
      grant usage on schema realtime to postgres with grant option;
    end if;
  end loop;
end $migration$;
