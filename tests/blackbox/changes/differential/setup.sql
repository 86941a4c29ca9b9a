-- What every seed's database has, beyond an app's, before its tables are drawn.

-- `keeper` owns the tables.
create role service_role bypassrls;
create role staff;
create role editor in role staff;
create role intern noinherit in role staff;
create role keeper;
create role heir in role keeper;
create role unprivileged login replication password 'unprivileged'
  in role anon, authenticated, service_role, editor, intern, heir;

create schema extensions;
create schema addons;
-- No wildcard of a binding covers this one.
create schema acl;
create schema "app-v2";
-- No role of a token may use this one, though policies call into it.
create schema closed;
grant usage on schema public, extensions, addons, acl, "app-v2" to public;
grant usage on schema closed to unprivileged;

create type mood as enum ('sad', 'ok', 'happy');
create domain positive as integer check (value > 0);

-- It is not immutable, so a plan that is kept holds the first caller's answer.
create function frozen_uid() returns uuid language sql immutable as $$
  select (nullif(current_setting('request.jwt.claims', true), '')::jsonb ->> 'sub')::uuid
$$;

-- These keep the first caller's answer too: in a setting, and in a plan of their own.
create function cached_team() returns text language plpgsql stable as $$
begin
  return coalesce(nullif(current_setting('app.team', true), ''), set_config('app.team', auth.jwt() ->> 'team', true));
end $$;
create function thawed_uid() returns uuid language plpgsql stable as $$
begin
  return public.frozen_uid();
end $$;

-- Replaced between rounds, while the policies that call it stay.
create function my_team() returns text language sql stable as $$ select 'red' $$;
create function outer_team() returns text language sql stable as $$ select public.my_team() $$;

create function closed.is_low(room integer) returns boolean language sql stable as $$
  select room < 2
$$;

create function not_for_anon(room integer) returns boolean language sql stable as $$
  select room > 1
$$;
revoke execute on function not_for_anon from public;
grant execute on function not_for_anon to authenticated, staff, intern, keeper;

create table acl.members (member uuid, room integer, id serial primary key);
create table acl.own_memberships (member uuid, room integer, id serial primary key);
alter table acl.own_memberships enable row level security;
create policy own on acl.own_memberships using (member = auth.uid());

create function is_member(wanted integer) returns boolean
language plpgsql stable security definer as $$
begin
  return exists (select from acl.members where member = auth.uid() and room = wanted);
end $$;

create function first_room() returns integer language sql stable as $$
  select min(room) from acl.members where member = auth.uid()
$$;

create function finds_member(wanted integer) returns boolean language plpgsql stable as $$
begin
  perform from acl.members where member = auth.uid() and room = wanted;
  return found;
end $$;

create function my_rooms() returns setof integer language sql stable security definer set search_path = acl as $$
  select room from members where member = (select auth.uid())
$$;

-- The members of a hall may enter its wings.
create table acl.wings (room integer, hall integer);
insert into acl.wings values (0, 1), (2, 1), (3, 2);
create function is_in_wing(room integer) returns boolean language sql stable security definer
return exists (select from acl.wings w where w.room = is_in_wing.room and w.hall in (select public.my_rooms()));

grant select on acl.members, acl.own_memberships, acl.wings to public;

alter publication supabase_realtime set (publish_via_partition_root);

-- Runs each query under its claims, and gives its one value or the error's SQLSTATE.
create function harness.ask(claims jsonb[], queries text[]) returns jsonb language plpgsql as $$
declare
  answers jsonb := '[]';
  answer jsonb;
begin
  for i in 1 .. cardinality(queries) loop
    begin
      discard plans;
      perform set_config('app.team', '', true);
      perform set_config('role', claims[i] ->> 'role', true),
              set_config('request.jwt.claims', claims[i]::text, true);
      execute queries[i] into answer;
    exception when others then
      answer := to_jsonb(sqlstate);
    end;
    perform set_config('role', 'none', true);
    answers := answers || jsonb_build_array(answer);
  end loop;
  return answers;
end $$;
