-- The tables $1, with what stands between each and the subscribers of the publication $2.
-- Through to_jsonb, since older versions lack some of a publication's options.
select coalesce(json_agg(json_build_object(
  'id', c.oid::int8,
  'name', format('%I.%I', n.nspname, c.relname),
  'schema', quote_ident(n.nspname),
  'is_partitioned', c.relkind = 'p',
  'has_row_security', c.relrowsecurity,
  'rows', tree.rows,
  'has_key', key.columns is not null,
  'is_key_deferrable', key.is_deferrable is true,
  'policy_names', array(select polname from pg_policy where polrelid = c.oid),
  'key', array(select quote_ident(attname) from pg_attribute where attrelid = c.oid and attnum = any(key.columns) order by attnum),
  'column_readers', array(
    select quote_ident(rolname) from pg_roles r
    where has_any_column_privilege(r.oid, c.oid, 'select') and not has_table_privilege(r.oid, c.oid, 'select')
  ),
  'read_by', array(
    select distinct format('%s.%I', other.relnamespace::regnamespace, other.relname)
    from pg_depend d join pg_policy p on p.oid = d.objid join pg_class other on other.oid = p.polrelid
    where d.classid = 'pg_policy'::regclass and d.refclassid = 'pg_class'::regclass and d.refobjid = c.oid and other.oid <> c.oid
    order by 1
  ),
  'without_old_rows', tree.without_old_rows,
  'without_identity', tree.without_identity,
  'with_old_rows', tree.with_old_rows,
  'has_virtual_column', exists (select from pg_attribute where attrelid = c.oid and attgenerated = 'v' and not attisdropped),
  'publication', quote_ident($2),
  'publishes_rewrites', coalesce(pub.pubupdate or pub.pubdelete, false),
  'is_identity_full', c.relreplident = 'f',
  'has_column_list', listed.columns is not null,
  'list_lacks_identity', coalesce(not listed.columns @> identity.columns, false),
  'filter_exceeds_identity', exists (
    select from regexp_matches(to_jsonb(entry) ->> 'prqual', ':varattno (\d+)', 'g') as used
    where not used[1]::int2 = any(identity.columns)
  ),
  'hides_generated', coalesce(to_jsonb(pub) ->> 'pubgencols' <> 's', false)
    and exists (select from pg_attribute where attrelid = c.oid and attgenerated = 's' and not attisdropped),
  -- The roles that tokens are likely to name, if they may select the key.
  'readers', array(
    select json_build_object(
      'role', r.rolname,
      'name', quote_ident(r.rolname),
      'policies_apply', c.relrowsecurity and not r.rolbypassrls
        and (c.relforcerowsecurity or not pg_has_role(r.oid, c.relowner, 'usage')),
      'has_policy', exists (
        select from pg_policy p
        where p.polrelid = c.oid and p.polpermissive and p.polcmd in ('r', '*') and p.polqual is not null
          and exists (select from unnest(p.polroles) named where named = 0 or pg_has_role(r.oid, named, 'usage'))
      ),
      'reads_all_data', pg_has_role(r.oid, 'pg_read_all_data', 'usage'),
      'grants', array(
        select json_build_object(
          'grantee', case when grantee = 0 then 'public' else grantee::regrole::text end,
          'column', lists.name,
          'is_plain', grantor = c.relowner and grantee <> c.relowner and not is_grantable
        )
        from (
          select null, coalesce(c.relacl, acldefault('r', c.relowner))
          union all
          select quote_ident(attname), attacl from pg_attribute where attrelid = c.oid and not attisdropped
        ) as lists (name, acl), aclexplode(acl)
        where privilege_type = 'SELECT' and (grantee = 0 or pg_has_role(r.oid, grantee, 'usage'))
      )
    )
    from pg_roles r
    where r.rolname !~ '^pg_' and not r.rolsuper and r.rolname <> session_user
      and (not r.rolcanlogin or r.rolname in ('anon', 'authenticated', 'service_role'))
      and has_schema_privilege(r.oid, n.oid, 'usage') and has_any_column_privilege(r.oid, c.oid, 'select')
      and not exists (select from unnest(key.columns) part where not has_column_privilege(r.oid, c.oid, part, 'select'))
    order by r.rolname
  )
) order by n.nspname, c.relname), '[]')::text
from pg_class c
join pg_namespace n on n.oid = c.relnamespace
left join pg_publication pub on pub.pubname::text = $2
left join pg_publication_rel entry on entry.prpubid = pub.oid and entry.prrelid = c.oid
cross join lateral (
  select translate(to_jsonb(entry) ->> 'prattrs', '[]', '{}')::int2[] as columns
) listed
left join lateral (
  select (indkey::int2[])[0:indnkeyatts - 1] as columns from pg_index
  where indrelid = c.oid and (indisprimary or indisreplident) order by indisreplident desc limit 1
) identity on true
left join lateral (
  select (indkey::int2[])[0:indnkeyatts - 1] as columns, not indimmediate as is_deferrable
  from pg_index where indrelid = c.oid and indisprimary
) key on true
cross join lateral (
  select
    coalesce(sum(greatest(reltuples, 0)) filter (where relkind = 'r'), 0)::int8 as rows,
    coalesce(array_agg(name order by name) filter (where relreplident <> 'f'), '{}') as without_old_rows,
    coalesce(array_agg(name order by name) filter (where relreplident = 'f'), '{}') as with_old_rows,
    coalesce(array_agg(name order by name) filter (where relkind = 'r' and relreplident <> 'f' and not exists (
      select from pg_index
      where indrelid = part.oid and indimmediate and (indisprimary and relreplident = 'd' or indisreplident and relreplident = 'i')
    )), '{}') as without_identity
  from pg_class part, format('%s.%I', part.relnamespace::regnamespace, part.relname) as name
  where part.oid = any(c.oid || array(select relid::oid from pg_partition_tree(c.oid)))
) tree
where c.oid = any($1::int8[]::oid[])
