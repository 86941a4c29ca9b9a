-- What the connection's role lacks to keep the schema realtime, and the publication $1 of its messages.
with objects (kind, name, owner) as (
  select 'schema', 'realtime', nspowner from pg_namespace
  where nspname = 'realtime' and not (has_schema_privilege(oid, 'usage') and has_schema_privilege(oid, 'create'))
  union all
  select 'table', format('realtime.%I', relname), relowner from pg_class
  where relnamespace = to_regnamespace('realtime') and relkind in ('r', 'p')
    and relname ~ '^(messages(_[0-9_]+)?|subscription|belfry_migrations)$'
)
select json_build_object(
  'role', quote_ident(session_user),
  'database', quote_ident(current_database()),
  'lacks_create', not has_database_privilege(current_database(), 'create')
    and (to_regnamespace('realtime') is null or not exists (select from pg_publication where pubname::text = $1)),
  'unowned', array(
    select json_build_object('kind', kind, 'name', name, 'owner', case
      when not rolsuper and (select rolinherit from pg_roles where rolname = session_user) then quote_ident(rolname)
    end)
    from objects join pg_roles on oid = owner
    where not pg_has_role(owner, 'usage') order by kind, name
  )
)::text
