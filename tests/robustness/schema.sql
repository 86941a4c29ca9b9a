-- Each tenant's database, once Belfry has migrated it.

create schema auth;
grant usage on schema auth to authenticated;

create function auth.jwt() returns jsonb language sql stable as $$
  select nullif(current_setting('request.jwt.claims', true), '')::jsonb
$$;

create policy insiders on realtime.messages to authenticated
  using (auth.jwt() ->> 'sub' <> 'eve') with check (auth.jwt() ->> 'sub' <> 'eve');

create table teams (member text, team text);
insert into teams values ('ann', 'ann'), ('bob', 'bob');
grant select on teams to authenticated;

create table notes (
  key bigint primary key,
  version bigint not null,
  owner text not null,
  secret text not null default 'for nobody'
);
grant select (key, version, owner) on notes to authenticated;
alter table notes enable row level security;

create publication supabase_realtime for table notes;
