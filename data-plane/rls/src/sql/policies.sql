-- The policies that a SELECT on table $1 by role $2 is under. It runs under an empty search_path.
select
  p.polpermissive,
  pg_get_expr(p.polqual, p.polrelid),
  p.polqual::text,
  -- Text such as IS DISTINCT FROM cannot say which schema its operator is from.
  exists (
    select from pg_depend d
    join pg_operator o on d.refclassid = 'pg_operator'::regclass and o.oid = d.refobjid
    join pg_namespace n on n.oid = o.oprnamespace
    where d.classid = 'pg_policy'::regclass and d.objid = p.oid and n.nspname <> 'pg_catalog'
      and not (n.nspname in ('public', 'extensions')
        and has_schema_privilege($2::name, n.oid, 'usage') and has_schema_privilege(n.oid, 'usage'))
  )
from pg_policy p
where p.polrelid = $1::int8::oid and p.polcmd in ('r', '*') and p.polqual is not null
  and exists (select from unnest(p.polroles) named where named = 0 or pg_has_role($2::name, named, 'usage'))
order by p.oid
