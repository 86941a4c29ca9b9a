-- The connection's search_path, and the database's own if it has one.
select current_setting('search_path'), (
  select substr(setting, length('search_path=') + 1)
  from pg_db_role_setting join pg_database d on d.oid = setdatabase, unnest(setconfig) setting
  where datname = current_database() and setrole = 0 and setting like 'search\_path=%'
)
