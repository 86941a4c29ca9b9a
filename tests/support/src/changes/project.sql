-- What an app's database has before its first table.

create schema auth;
grant usage on schema auth to public;
create function auth.jwt() returns jsonb language sql stable as $$
  select nullif(current_setting('request.jwt.claims', true), '')::jsonb
$$;
create function auth.uid() returns uuid language sql stable as $$
  select (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub')::uuid
$$;

-- Some builds of Postgres lack ICU. There these two compare bytes.
do $$
begin
  create collation caseless (provider = icu, locale = '@colStrength=secondary', deterministic = false);
  create collation linguistic (provider = icu, locale = 'und');
exception when feature_not_supported then
  create collation caseless from "C";
  create collation linguistic from "C";
end $$;

-- A subscriber that has been sent a mark has been sent all that was committed before it.
create schema harness;
create table harness.marks (id bigint primary key);
grant usage on schema harness to public;
grant select on harness.marks to public;

create publication supabase_realtime for table harness.marks;
