-- After reached.sql: a text that differs whenever definitions.sql would, or the publication has gained or
-- lost one of those tables.
, parts (oid) as (
  select id from reached where class = 'pg_class'::regclass and not is_start
  union
  select inhrelid from parts join pg_inherits on inhparent = parts.oid
),
written (id, xmin) as (
  select parts.oid, used.xmin from parts, lateral (
    select unnest(array[c.xmin, (select xmin from pg_namespace where oid = c.relnamespace)]) from pg_class c where oid = parts.oid
    union all select xmin from pg_attribute where attrelid = parts.oid and attnum > 0
    union all select xmin from pg_policy where polrelid = parts.oid
    union all select xmin from pg_rewrite where ev_class = parts.oid
    union all select xmin from pg_publication_rel where prrelid = parts.oid
    offset 0
  ) used (xmin)
  union all
  select reached.id, f.xmin from reached, lateral (
    select unnest(array[f.xmin, (select xmin from pg_namespace where oid = f.pronamespace)]) from pg_proc f
    where reached.class = 'pg_proc'::regclass and oid = reached.id
    offset 0
  ) f (xmin)
  union all select oid, xmin from pg_publication
  -- Postgres 14 publishes no schemas.
  union all select objid, xmin from pg_depend where classid = to_regclass('pg_catalog.pg_publication_namespace')
  union all select member, xmin from pg_auth_members
),
version (version) as (
  select concat_ws(
    ' ', sum(id::int8), sum(xmin::text::int8),
    (select sum(oid::int8 * (1 + 2 * rolbypassrls::int + 4 * rolinherit::int + 8 * rolsuper::int)) from pg_roles)
  )
  from written
)
